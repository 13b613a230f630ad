"""Turns an access whose lanes choose between indices into a branch between accesses, each of them contiguous.

    v = x[select(free, i + 1, i)]   ==>   v = x[i + 1] if free else x[i]
    v = x[max(i - 1, 0)]            ==>   v = x[i - 1] if i - 1 > 0 else x[0]

That spares a gather, and shows how far a scatter reaches.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

from adcc.ir.effects import ACCESSES
from adcc.ir.nodes import Block, Stmt, Value, const
from adcc.ir.prune import prune
from adcc.ir.rewrite import Rewriter, loop_bounds, substitute
from adcc.ir.stages import parallel_loop
from adcc.ir.wrapping import equals_its_form
from adcc.offload.spaces import Space
from adcc.offload.uniformity import Uniformity
from adcc.offload.vectorise import memory_stride, static_trips

NOTE = "one of the indices that the lanes choose between"
_DEEPEST = 2
_MOST_ACCESSES = 32
_LONGEST_ROW_WITH_COSTLY_EDGES = 128


class _Choice(NamedTuple):
    """By the first operand of a `select`, or by the operand that a `min` or `max` gives."""

    chooser: Stmt
    first: _Choice | list[Value]
    second: _Choice | list[Value]


def split_chosen_indices(stage: Block) -> Block:
    """Serial loops must start at constants."""
    loop = parallel_loop(stage)
    if loop is None or not any(stmt.op in ACCESSES and any(map(_chooser, stmt.indices)) for stmt in loop.body.walk()):
        return stage
    splitter = _Splitter(Space(stage))
    plans = {stmt: plan for stmt in loop.body.walk() if stmt.op in ACCESSES and (plan := splitter.plan(stmt))}
    if not 0 < len(plans) <= _MOST_ACCESSES:
        return stage
    return prune(substitute(stage, plans.__contains__, lambda copier, stmt: _build(copier, stmt, plans[stmt])))


def _chooser(index: Value) -> Stmt | None:
    return index.stmt if index.stmt is not None and index.stmt.op in ("select", "min", "max") else None


class _Splitter:
    def __init__(self, space: Space) -> None:
        self.space = space
        lane, start, stop = loop_bounds(space.loop)[-1]
        self.uniformity = Uniformity(space.loop.body, lane)
        trips = static_trips(start, stop)
        self.has_short_rows = trips is not None and trips <= _LONGEST_ROW_WITH_COSTLY_EDGES

    def plan(self, access: Stmt) -> _Choice | list[Value] | None:
        if self.stride(access, access.indices) in (0, 1) or not any(map(_chooser, access.indices)):
            return None
        if access.op != "load" and (
            access.op == "store" or not self.space.is_isolated(self.space.survey.sites[access])
        ):
            return None
        plan = self.split(access, access.indices, _DEEPEST)
        for indices in _leaves(plan):
            is_exact = all(map(partial(equals_its_form, self.space.ranges), indices, access.target.shape))
            if not is_exact or self.stride(access, indices, usual=True) not in (0, 1):
                return None
        return None if plan == list(access.indices) else plan

    def stride(self, access: Stmt, indices: Sequence[Value], *, usual: bool = False) -> int | None:
        return memory_stride(Stmt("load", tuple(indices), buffer=access.buffer), self.uniformity, usual=usual)

    def split(self, access: Stmt, given: Sequence[Value], depth: int) -> _Choice | list[Value]:
        indices = list(map(self.settled, given))
        for chooser in filter(None, map(_chooser, indices)) if depth else ():
            if chooser.op == "select":
                is_worthwhile = self.uniformity.varies(chooser.args[0]) and (
                    self.has_short_rows
                    or self.stride(access, indices, usual=True) is None
                    or self.uniformity.follows_data(chooser.args[0])
                )
            else:
                is_worthwhile = self.has_short_rows and self.uniformity.varies(chooser.result)
            if is_worthwhile:
                first, second = ([_given(index, chooser, side) for index in indices] for side in (-2, -1))
                return _Choice(chooser, self.split(access, first, depth - 1), self.split(access, second, depth - 1))
        return indices

    def settled(self, index: Value) -> Value:
        """Without the clamps that never take effect."""
        ranges = self.space.ranges
        while (clamp := _chooser(index)) and clamp.op != "select":
            for kept, other in (clamp.args, clamp.args[::-1]):
                larger, smaller = (kept, other) if clamp.op == "max" else (other, kept)
                if ranges.is_nonnegative(ranges.limit(larger, -1) - ranges.limit(smaller, 1)):
                    index = kept
                    break
            else:
                break
        return index


def _given(index: Value, chooser: Stmt, side: int) -> Value:
    own = _chooser(index)
    is_alike = own is chooser or (
        own is not None and own.op == chooser.op == "select" and own.args[0] is chooser.args[0]
    )
    return own.args[side] if own and is_alike else index


def _leaves(plan: _Choice | list[Value]) -> Iterator[list[Value]]:
    if isinstance(plan, _Choice):
        yield from _leaves(plan.first)
        yield from _leaves(plan.second)
    else:
        yield plan


def _build(copier: Rewriter, access: Stmt, plan: _Choice | list[Value]) -> list[Value]:
    b = copier.b
    loaded = [b.variable(const(0, result.dtype), result.name) for result in access.results]

    def follow(part: _Choice | list[Value]) -> None:
        if isinstance(part, _Choice):
            op, args = part.chooser.op, copier.all(part.chooser.args)
            condition = args[0] if op == "select" else b.op("le" if op == "min" else "ge", *args)
            b.branch(condition, partial(follow, part.first), partial(follow, part.second))
            return
        args = copier.all([*part, *access.args[len(part) :]])
        made = b.emit(access.op, args, [v.dtype for v in loaded], buffer=access.buffer, attr=access.attr)
        made.note = NOTE * isinstance(plan, _Choice)
        copier.assign(loaded, made.results)

    follow(plan)
    return list(map(b.read, loaded))
