"""Nested tuples of arguments and results. All of it is plain enough for `torch.compile` to trace."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Slot:
    """Stands for the array with this number, among a call's arguments."""

    number: int


def leaves(tree: Any) -> list[Any]:
    return [leaf for branch in tree for leaf in leaves(branch)] if isinstance(tree, (tuple, list)) else [tree]


def map_tree(change: Callable[[Any], Any], tree: Any) -> Any:
    """Lists become tuples."""
    if not isinstance(tree, (tuple, list)):
        return change(tree)
    branches = [map_tree(change, branch) for branch in tree]
    return type(tree)(*branches) if hasattr(tree, "_fields") else tuple(branches)


def nest(like: Any, values: Sequence[Any]) -> Any:
    remaining = iter(values)
    return map_tree(lambda _: next(remaining), like)


def split(arguments: tuple[Any, ...], kind: type) -> tuple[tuple[Any, ...], list[Any]]:
    """The arguments with a Slot for each array of this kind, and those arrays."""
    arrays: list[Any] = []

    def take(leaf: Any) -> Any:
        if not isinstance(leaf, kind):
            return leaf
        arrays.append(leaf)
        return Slot(len(arrays) - 1)

    return map_tree(take, arguments), arrays


def pick(mask: Sequence[bool], values: Sequence[Any]) -> list[Any]:
    return [value for is_wanted, value in zip(mask, values, strict=True) if is_wanted]


def spread(mask: Sequence[bool], values: Sequence[Any]) -> list[Any]:
    """The reverse of `pick`, with None in the gaps."""
    remaining = iter(values)
    return [next(remaining) if is_wanted else None for is_wanted in mask]
