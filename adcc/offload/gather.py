"""Rewrites a scatter at constant offsets, such as a stencil's adjoint, as a gather.

The primal `y[i] = f(x[i - 1], x[i + 1])` has the return sweep on the left, with g for x.grad. Its forward sweep
is in u and v.

    parallel for i in a..b:           parallel for k in a-1..b+1:
      g[i - 1] += u(i)        ==>       g[k] += (u(k + 1) if a <= k + 1 < b) + (v(k - 1) if a <= k - 1 < b)
      g[i + 1] += v(i)                parallel for i in a..b:
      rest(i)                           rest(i)

Each iteration then updates one element of its own. The price is that what u and v share is computed twice.
"""

from __future__ import annotations

import itertools
import statistics
from collections import defaultdict
from collections.abc import Collection, Sequence
from functools import partial
from typing import NamedTuple

from adcc.ir.affine import Affine
from adcc.ir.builder import Builder, Variable
from adcc.ir.dependence import Dependence, is_rival, is_write
from adcc.ir.effects import OBSERVABLE
from adcc.ir.nodes import FALSE, MAX_EXTENT, TRUE, Block, Buffer, Stmt, Value, const
from adcc.ir.prune import Slices, prune
from adcc.ir.ranges import Ranges
from adcc.ir.rewrite import Recomputer, Rewriter, loop_bounds, substitute
from adcc.ir.sequentialise import contested
from adcc.ir.stages import parallel_loop
from adcc.ir.survey import Site, Survey
from adcc.offload.bounds import in_bounds
from adcc.offload.cost import size
from adcc.offload.vectorise import static_trips

_Offset = tuple[int, ...]
_FREE_COST_PER_OFFSET = 12
_LONG_ROW = 128
_LARGEST_OFFSET = 2**13


class _Target(NamedTuple):
    """The element that one iteration of the gather updates."""

    buffer: Buffer
    indices: tuple[Affine, ...]


class _Slice(NamedTuple):
    """What the updates at one offset need. `loads` has each load's original, and `targets` each update's element."""

    body: Block
    loads: dict[Stmt, Stmt]
    targets: dict[Stmt, _Target]


def scatter_to_gather(stage: Block) -> list[Block]:
    """The stage itself, or the gather and what remains. Bounds checks must already be in place."""
    loop = parallel_loop(stage)
    if loop is None or any(stmt.op == "check" and stmt.message.level == "error" for stmt in loop.body.walk()):
        return [stage]
    dependence = Dependence(Survey(stage))
    by_offset = _find_stencils(loop, dependence)
    if not by_offset:
        return [stage]
    slices, needs = {}, Slices(loop.body)
    allowance = 2 * size(loop.body) + _FREE_COST_PER_OFFSET * len(by_offset)
    for offset, updates in by_offset.items():
        part = slices[offset] = _slice(loop.body, updates, needs.needed_by(updates))
        allowance -= size(part.body)
        if allowance < 0 or _reads_own_writes(part, dependence):
            return [stage]
    near_limits = _axes_near_limits(loop, by_offset, dependence.ranges)
    if not all(_stays_near_zero(target, near_limits) for updates in by_offset.values() for target in updates.values()):
        return [stage]
    gather = prune(_gather(stage, loop, slices, near_limits))
    if _races(gather):
        return [stage]
    moved = {update for updates in by_offset.values() for update in updates}
    rest = prune(substitute(stage, moved.__contains__))
    return [gather, *([rest] if parallel_loop(rest) else [])]


def _races(gather: Block) -> bool:
    """It updates every element, even those that a red-black sweep only reads."""
    loop = parallel_loop(gather)
    loaded = {stmt.buffer for stmt in gather.walk() if stmt.op == "load"}
    if loop is None or not any(stmt.op == "accumulate" and stmt.buffer in loaded for stmt in gather.walk()):
        return False
    return bool(contested(loop, Dependence(Survey(gather))))


def _find_stencils(loop: Stmt, dependence: Dependence) -> dict[_Offset, dict[Stmt, _Target]]:
    survey, counters = dependence.survey, loop.body.params
    families: dict[_Target, dict[Stmt, _Offset]] = defaultdict(dict)
    for buffer, sites in survey.accesses.items():
        for site in sites:
            if site.stmt.op == "accumulate" and site.stmt.operator == "add" and (found := _split(site, loop, survey)):
                families[_Target(buffer, found[0])][site.stmt] = found[1]
    by_offset: dict[_Offset, dict[Stmt, _Target]] = defaultdict(dict)
    for (buffer, forms), offsets in families.items():
        if len(set(offsets.values())) < 2 or not all(_is_isolated(survey.sites[s], dependence) for s in offsets):
            continue
        if any(max(axis) - min(axis) > _LARGEST_OFFSET for axis in zip(*offsets.values(), strict=True)):
            continue
        centre = [statistics.median_low(axis) for axis in zip(*set(offsets.values()), strict=True)]
        shift = dict(zip(counters, centre, strict=True))
        target = _Target(buffer, tuple(form + sum(shift.get(atom, 0) for atom in form.terms) for form in forms))
        for update, offset in offsets.items():
            by_offset[tuple(own - middle for own, middle in zip(offset, centre, strict=True))][update] = target
    return dict(sorted(by_offset.items()))


def _axes_near_limits(loop: Stmt, offsets: Collection[_Offset], ranges: Ranges) -> set[Value]:
    """The indices whose range might wrap once it is widened by the offsets."""
    return {
        index
        for (index, _, _), shifts in zip(loop_bounds(loop), zip(*offsets, strict=True), strict=True)
        for margin in [max(shifts) - min(shifts)]
        if not all(ranges.fits(Affine.of(index) + by, index.dtype) for by in (-margin, margin + 1))
    }


def _stays_near_zero(target: _Target, indices: set[Value]) -> bool:
    """Whether these loop indices are about the target's own, so that far outside any axis they update nothing."""
    followers = (form for form in target.indices if not indices.isdisjoint(form.terms))
    return all(len(form.terms) == 1 and abs(form.constant) <= _LARGEST_OFFSET for form in followers)


def _split(site: Site, loop: Stmt, survey: Survey) -> tuple[tuple[Affine, ...], _Offset] | None:
    """The indices without their offsets, and the offsets, if each loop index steps along an axis of its own."""
    counters = loop.body.params
    offsets, forms = {}, []
    for form in map(survey.form, site.stmt.indices):
        moving = form.only(lambda atom: not survey.is_fixed(atom)).terms
        if moving:
            counter = next(iter(moving))
            if moving != {counter: 1} or counter not in counters or counter in offsets:
                return None
            offsets[counter] = form.constant
        forms.append(form - form.constant if moving else form)
    return (tuple(forms), tuple(offsets[counter] for counter in counters)) if len(offsets) == len(counters) else None


def _is_isolated(site: Site, dependence: Dependence) -> bool:
    before = itertools.takewhile(lambda other: not other.loops, dependence.survey.accesses[site.stmt.target])
    rivals = partial(is_rival, site.stmt)
    return not (any(rivals(other.stmt) for other in before) or any(dependence.meeting(site, 1, rivals)))


def _slice(body: Block, updates: dict[Stmt, _Target], needed: dict[Block, list[Stmt]]) -> _Slice:
    loads, targets = dict[Stmt, Stmt](), dict[Stmt, _Target]()

    class Slicer(Rewriter):
        def block(self, block: Block) -> None:
            super().block(Block(stmts=needed.get(block, ())))

        def stmt(self, stmt: Stmt) -> None:
            if stmt in updates:
                targets[self.b.emit("accumulate", [self[stmt.args[-1]]], buffer=stmt.buffer)] = updates[stmt]
            elif stmt.op == "load" or (stmt.op == "accumulate" and stmt.results):
                load = self.b.emit("load", self.all(stmt.indices), [stmt.result.dtype], buffer=stmt.buffer)
                loads[load] = stmt
                self.bind(stmt.results, load.results)
            elif stmt.op not in OBSERVABLE:
                super().stmt(stmt)

    return _Slice(Block(body.params, prune(Slicer().run(body)).stmts), loads, targets)


def _reads_own_writes(part: _Slice, dependence: Dependence) -> bool:
    loads = (dependence.survey.sites[part.loads[load]] for load in part.body.walk() if load.op == "load")
    return any(any(dependence.preceding(load, is_write)) for load in loads)


class _Summer(Rewriter):
    """Copies a slice, adding its updates to running totals."""

    def __init__(self, b: Builder, copies: dict[Value, Value], targets: dict[Stmt, _Target]) -> None:
        super().__init__(b, copies)
        self.targets, self.depth = targets, b.depth
        self.totals: dict[_Target, Variable] = {}

    def stmt(self, stmt: Stmt) -> None:
        b = self.b
        if stmt.op == "load":
            self.bind(stmt.results, [b.load(stmt.target, self.all(stmt.args))])
        elif stmt.op == "accumulate":
            total = self.totals.setdefault(
                self.targets[stmt], b.variable(const(0, stmt.target.dtype), "total", depth=self.depth)
            )
            b.write(total, b.op("add", b.read(total), self[stmt.args[-1]]))
        else:
            super().stmt(stmt)


def _gather(stage: Block, loop: Stmt, slices: dict[_Offset, _Slice], near_limits: set[Value]) -> Block:
    b = Builder()
    outside = Rewriter(b)
    outside.block(Block(stmts=stage.stmts[:-1]))
    bounds = [
        _clamped(b, outside[start], outside[stop]) if index in near_limits else (outside[start], outside[stop])
        for index, start, stop in loop_bounds(loop)
    ]
    targets = {update: target for part in slices.values() for update, target in part.targets.items()}

    def sources(indices: Sequence[Value], offset: _Offset) -> list[Value]:
        return [b.op("sub" if by > 0 else "add", i, abs(by)) for i, by in zip(indices, offset, strict=True)]

    def in_range(indices: Sequence[Value], offsets: Collection[_Offset]) -> Value:
        firsts, lasts = (sources(indices, tuple(map(pick, zip(*offsets, strict=True)))) for pick in (max, min))
        ends = zip(firsts, lasts, bounds, strict=True)
        tests = [test for low, high, (start, stop) in ends for test in (b.op("ge", low, start), b.op("lt", high, stop))]
        return b.reduce("and", tests, TRUE)

    def element(indices: Sequence[Value], *, is_inside: bool) -> None:
        summer = _Summer(b, dict(outside.copies), targets)
        for offset, part in slices.items():
            b.span = loop.span
            add = partial(summer.inline, part.body, *sources(indices, offset))
            b.branch(TRUE if is_inside else in_range(indices, [offset]), add)
        here = Recomputer(b, outside.copies | dict(zip(loop.body.params, indices, strict=True)))
        for (buffer, forms), total in summer.totals.items():
            at = [_build_index(b, form, here) for form in forms]
            b.branch(in_bounds(b, buffer, at), partial(b.accumulate, buffer, at, b.read(total)))

    def iteration(*indices: Value) -> None:
        """Away from the edges, one test serves for all the offsets."""
        is_cheap = sum(size(part.body) for part in slices.values()) <= _FREE_COST_PER_OFFSET * len(slices)
        has_long_rows = (static_trips(*bounds[-1]) or _LONG_ROW) >= _LONG_ROW
        sides = (partial(element, indices, is_inside=is_inside) for is_inside in (True, False))
        b.branch(in_range(indices, slices) if is_cheap and has_long_rows else FALSE, *sides)

    b.span = loop.span
    widened = [
        (b.op("add", start, min(shifts)), b.op("add", stop, max(shifts)))
        for (start, stop), shifts in zip(bounds, zip(*slices, strict=True), strict=True)
    ]
    gather = b.parallel(widened, iteration, [index.name for index in loop.body.params])
    names = ", ".join(dict.fromkeys(target.buffer.name for target in targets.values()))
    gather.note = f"{names}: constant offsets, so the scatter became this gather"
    return b.finish()


def _clamped(b: Builder, start: Value, stop: Value) -> tuple[Value, Value]:
    """Leaves out only iterations whose updates are out of bounds, and so are never made."""
    least, greatest = -2 * _LARGEST_OFFSET, MAX_EXTENT + 2 * _LARGEST_OFFSET
    return b.op("max", start, least), b.op("min", stop, greatest)


def _build_index(b: Builder, form: Affine, here: Recomputer) -> Value:
    dtypes = {atom.dtype for atom in form.terms}
    return form.build(b, here.__getitem__, *(dtypes if len(dtypes) == 1 else ()))
