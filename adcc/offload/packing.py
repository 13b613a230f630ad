"""Packing: a copy of an operand in which the lanes' elements lie side by side, made once for many uses.

    parallel for k, i:                        parallel for c, i: packed[c, i] = x[i, c]
      for c: total += w[k, c] * x[i, c]  ==>  parallel for k, i:
                                                for c: total += w[k, c] * packed[c, i]

Sums are packed the other way round: they go to a cleared copy, which is added to the buffer afterwards.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial

from adcc.ir.affine import Affine
from adcc.ir.builder import Builder
from adcc.ir.nodes import TRUE, Block, Stmt, Value, const
from adcc.ir.prune import prune
from adcc.ir.rewrite import Rewriter, Speculator, substitute
from adcc.ir.survey import Site
from adcc.offload.bounds import in_bounds
from adcc.offload.cost import trip_count
from adcc.offload.lower import decide_branches
from adcc.offload.privatise import is_touched
from adcc.offload.spaces import Ends, Space, allocate_temporary, rebuild_loop
from adcc.offload.tuning import Tuning
from adcc.offload.uniformity import Uniformity
from adcc.offload.vectorise import memory_stride

NOTE = "packed, so that its lanes lie side by side"
_FEWEST_USES = 4
_MOST_GROWTH = 4
_MOST_PACKED = 16


def uses_if_packed(space: Space, site: Site, tuning: Tuning) -> float:
    """How often each element of a packed copy would be used; 0 if there can be no such copy, or it would not pay."""
    stmt, counters = site.stmt, space.counters(site)
    is_sum = stmt.op == "accumulate" and stmt.operator == "add" and not stmt.results
    moving = space.moved_by(stmt) if stmt.op == "load" or is_sum else None
    if not moving or space.volume(counters) < tuning.large_loop:
        return 0
    uses = space.volume(k for k in counters if k not in moving)
    size = math.prod(end[1] - end[0] if end else math.inf for end in map(space.static_ends, moving))
    if uses < _FEWEST_USES or not (size <= _MOST_GROWTH * (stmt.target.static_size or 0) or space.spans(site, moving)):
        return 0
    return uses if (space.is_isolated if is_sum else space.is_unwritten)(site) else 0


def pack_operands(b: Builder, space: Space, tuning: Tuning) -> tuple[list[Block], Block, list[Block]]:
    """Stages to run first, the stage, and stages to run afterwards, for lanes along its last axis."""
    lane = space.axes[-1]
    uniformity, packs = Uniformity(space.loop.body, lane), dict[object, _Pack]()
    routes: dict[Stmt, tuple[_Pack, list[Value]]] = {}
    for site in (site for sites in space.survey.accesses.values() for site in sites):
        if memory_stride(site.stmt, uniformity) in (0, 1) or not uses_if_packed(space, site, tuning):
            continue
        moving = space.moved_by(site.stmt) or set()
        counters = sorted((k for k in space.counters(site) if k in moving), key=lambda k: k is lane)
        key = _identity(space, site, counters)
        if key in packs or len(packs) < _MOST_PACKED:
            packs[key] = packs.get(key) or _Pack(b, space, site, counters)
            routes[site.stmt] = packs[key], counters
    if not packs:
        return [], space.stage, []

    def reroute(copier: Rewriter, stmt: Stmt) -> Sequence[Value]:
        pack, counters = routes[stmt]
        at = pack.slot(copier.b, copier.all(counters))
        if stmt.op == "load":
            return [copier.b.load(pack.buffer, at)]
        copier.b.accumulate(pack.buffer, at, copier[stmt.args[-1]])
        return []

    sums = [pack for pack in packs.values() if pack.access.op != "load"]
    stage = prune(substitute(space.stage, routes.__contains__, reroute))
    return [pack.stage(pack.fill) for pack in packs.values()], stage, [pack.stage(pack.drain) for pack in sums]


def _identity(space: Space, site: Site, counters: list[Value]) -> object:
    """Equal for accesses that can share a copy, as those of a loop and of its reverse can."""

    def spelt(form: Affine) -> object:
        return form.constant, frozenset((counters.index(k) if k in counters else k, n) for k, n in form.terms.items())

    forms = tuple(spelt(space.survey.form(index)) for index in site.stmt.indices)
    ends = [space.static_ends(k) or space.survey.counters[k] for k in counters]
    around = {space.survey.counters[k] for k in space.counters(site) if space.static_ends(k) is None}
    return site.stmt.op, site.stmt.target, forms, tuple(ends), frozenset(around)


class _Pack:
    def __init__(self, b: Builder, space: Space, site: Site, counters: list[Value]) -> None:
        self.space, self.access, self.counters = space, site.stmt, counters
        self.bounds = [self._ends(b, counter) for counter in counters]
        if not all(map(space.static_ends, counters)):  # its size is limited only if the access is ever made
            runs = b.reduce("and", [b.op("lt", *self._ends(b, k)) for k in space.counters(site)], TRUE)
            self.bounds = [(start, b.op("select", runs, stop, start)) for start, stop in self.bounds]
        shape = [trip_count(b, *ends) for ends in self.bounds]
        self.buffer = allocate_temporary(b, f"{site.stmt.target.name}.packed", site.stmt.target, shape)

    def _ends(self, b: Builder, counter: Value) -> Ends:
        if ends := self.space.static_ends(counter):
            return const(ends[0], counter.dtype), const(ends[1], counter.dtype)
        start, stop = self.space.survey.counters[counter]
        return Speculator(b)[start], Speculator(b)[stop]

    def slot(self, b: Builder, counters: Sequence[Value]) -> list[Value]:
        return [b.op("sub", counter, start) for counter, (start, _) in zip(counters, self.bounds, strict=True)]

    def stage(self, body: Callable[..., None]) -> Block:
        stage = rebuild_loop(self.space.loop, self.bounds, [counter.name for counter in self.counters], body)
        stage.stmts[-1].note = f"{self.access.target.name}: {NOTE}"
        return decide_branches(stage)

    def _element(self, b: Builder, counters: Sequence[Value]) -> list[Value]:
        """It may lie outside the buffer, where the loops' conditions kept the access from being made."""
        here = Speculator(b, dict(zip(self.counters, counters, strict=True)))
        return [self.space.survey.form(index).build(b, here.__getitem__, index.dtype) for index in self.access.indices]

    def fill(self, b: Builder, *counters: Value) -> None:
        source, value = self.access.target, const(0, self.buffer.dtype)
        at = self._element(b, counters)
        copied = (
            b.choose(in_bounds(b, source, at), partial(b.load, source, at), value) if self.access.results else value
        )
        b.store(self.buffer, self.slot(b, counters), copied)

    def drain(self, b: Builder, *counters: Value) -> None:
        target, total = self.access.target, b.load(self.buffer, self.slot(b, counters))
        at = self._element(b, counters)
        b.branch(
            b.op("and", in_bounds(b, target, at), is_touched(b, total, "add")), partial(b.accumulate, target, at, total)
        )
