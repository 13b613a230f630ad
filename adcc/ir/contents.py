"""What memory is known to hold at a point of a stage."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from adcc.ir.affine import Forms
from adcc.ir.nodes import Buffer, Value

Indices = tuple[Value, ...]
_Terms = tuple[frozenset[tuple[Value, int]], ...]
_Offsets = tuple[int, ...]
# The elements of a buffer, by their indices' terms and constants. Equal terms with other constants are elsewhere.
_Places = dict[_Terms, dict[_Offsets, list[Indices]]]

_MOST_COMPARED = 128  # a write forgets the older of the elements whose indices have other terms than its own


class _Known:
    """Of one buffer. Without `is_whole`, the blocks around know more."""

    def __init__(self, *, is_whole: bool) -> None:
        self.is_whole = is_whole
        self.values: dict[Indices, Value] = {}
        self.places: _Places = {}
        self.unplaced: list[Indices] = []  # most buffers are never written, and so need no places


class Contents:
    def __init__(self) -> None:
        self._form = Forms()
        self._blocks: list[dict[Buffer, _Known]] = [{}]

    @contextmanager
    def block(self) -> Iterator[None]:
        """What is learnt inside is forgotten after it. Then `forget` the buffers that it wrote."""
        self._blocks.append({})
        yield
        self._blocks.pop()

    def get(self, buffer: Buffer, indices: Indices) -> Value | None:
        return next((known.values[indices] for known in self._visible(buffer) if indices in known.values), None)

    def note(self, buffer: Buffer, indices: Indices, value: Value) -> None:
        known = self._blocks[-1].get(buffer) or self._blocks[-1].setdefault(buffer, _Known(is_whole=False))
        known.values[indices] = value
        known.unplaced.append(indices)

    def forget(self, buffers: Iterable[Buffer]) -> None:
        self._blocks[-1].update((buffer, _Known(is_whole=True)) for buffer in buffers)

    def forget_all(self) -> None:
        self._blocks = [{} for _ in self._blocks]

    def overwrite(self, buffer: Buffer, indices: Indices) -> None:
        """Forgets every element that may be this one."""
        known, (terms, offsets) = self._own(buffer), self._place(indices)
        alike = known.places.pop(terms, {})
        stale = alike.pop(offsets, [])
        others = [(family, at) for family, places in known.places.items() for at in places]
        for age, (family, at) in enumerate(reversed(others)):
            differs = any(x == y and a != b for x, y, a, b in zip(family, terms, at, offsets, strict=True))
            if age >= _MOST_COMPARED or not differs:
                stale += known.places[family].pop(at)
        known.places = {family: places for family, places in (*known.places.items(), (terms, alike)) if places}
        for gone in stale:
            del known.values[gone]

    def _visible(self, buffer: Buffer) -> Iterator[_Known]:
        for block in reversed(self._blocks):
            if known := block.get(buffer):
                yield known
                if known.is_whole:
                    return

    def _own(self, buffer: Buffer) -> _Known:
        """All that is known of the buffer, in a table of the innermost block's own, with every element placed."""
        known = self._blocks[-1].get(buffer)
        if known is None or not known.is_whole:
            tables = [other.values.items() for other in self._visible(buffer)]
            known = self._blocks[-1][buffer] = _Known(is_whole=True)
            known.values = dict(itertools.chain(*reversed(tables)))
            known.unplaced = list(known.values)
        for indices in known.unplaced:
            terms, offsets = self._place(indices)
            known.places.setdefault(terms, {}).setdefault(offsets, []).append(indices)
        known.unplaced.clear()
        return known

    def _place(self, indices: Indices) -> tuple[_Terms, _Offsets]:
        forms = [self._form(index) for index in indices]
        return tuple(frozenset(form.terms.items()) for form in forms), tuple(form.constant % 2**32 for form in forms)
