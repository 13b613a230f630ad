"""Finds the part of a serial loop's body that has to run in order, and what can run before or after all of it."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from adcc.ir.dependence import Dependence, is_write
from adcc.ir.effects import ACCESSES, SPECULATABLE, STACK_ACCESSES, WRITES
from adcc.ir.nodes import Block, Buffer, Stmt, Value
from adcc.ir.rewrite import free_values


class Parts(NamedTuple):
    """A body's statements, each part in program order. Trips of `before` are independent, as are those of `after`."""

    before: list[Stmt]
    ordered: list[Stmt]
    after: list[Stmt]


def split_body(loop: Stmt, dependence: Dependence) -> Parts:
    """Sums keep their order, so running the parts one after another gives the very bits that the loop does."""
    body = loop.body
    contested, carried = set(_contested(loop, dependence)), set(body.params[1:])
    seeds = {
        stmt
        for stmt in body.stmts
        if not carried.isdisjoint(uses(stmt))
        or any(inner in contested or inner.op in STACK_ACCESSES for inner in _whole(stmt).walk())
    }
    earlier = _prerequisites(body)
    follows, precedes = set(seeds), seeds | {value.stmt for value in body.yields}
    for stmt in body.stmts:
        if not follows.isdisjoint(earlier[stmt]):
            follows.add(stmt)
    for stmt in reversed(body.stmts):
        if stmt in precedes:
            precedes.update(earlier[stmt])
    parts = Parts([], [], [])
    for stmt in body.stmts:
        (parts.after if stmt not in precedes else parts.ordered if stmt in follows else parts.before).append(stmt)
    return parts


def uses(stmt: Stmt) -> list[Value]:
    return free_values(_whole(stmt)) if stmt.blocks else list(stmt.args)


def _whole(stmt: Stmt) -> Block:
    return Block(stmts=[stmt])


def _contested(loop: Stmt, dependence: Dependence) -> Iterator[Stmt]:
    """The accesses that may meet another trip's, where one of the two writes."""
    depth = len(dependence.survey.sites[loop].loops) + 1
    for sites in dependence.survey.within(loop).values():
        for site in sites:
            if any(dependence.crossing(site, depth, bool if site.stmt.op in WRITES else is_write)):
                yield site.stmt


def _prerequisites(body: Block) -> dict[Stmt, set[Stmt]]:
    """For each statement, those that must come before it in the same trip."""
    earlier: dict[Stmt, set[Stmt]] = {}
    writer: dict[Buffer, Stmt] = {}
    readers: dict[Buffer, list[Stmt]] = defaultdict(list)
    latest_check = None
    for stmt in body.stmts:
        found = {value.stmt for value in uses(stmt)}
        if stmt.op not in SPECULATABLE:
            found.add(latest_check)
        for access in (inner for inner in _whole(stmt).walk() if inner.op in ACCESSES):
            found.add(writer.get(access.target))
            if access.op in WRITES:
                found.update(readers.pop(access.target, ()))
                writer[access.target] = stmt
            else:
                readers[access.target].append(stmt)
        earlier[stmt] = {other for other in found if other in earlier and other is not None}
        latest_check = stmt if stmt.op == "check" else latest_check
    return earlier
