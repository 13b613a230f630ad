"""Keeps `y[p[i]] = v` parallel, on the program's word that no two iterations store different values to one element.

    primal           forward sweep     return sweep
    y[p[i]] = v      k = p[i]          v.grad += atomic_exchange(y.grad[k], 0)

Nothing else in the loop may touch `y`. Iterations that store the same value to one element pass its gradient on once.
"""

from __future__ import annotations

from adcc.ir.dependence import Dependence
from adcc.ir.nodes import GRAD, Block, Operator, Stmt, const
from adcc.ir.rewrite import Rewriter
from adcc.ir.stages import parallel_loop
from adcc.ir.survey import Site, Survey


def is_scattered_store(survey: Survey, a: Site, b: Site) -> bool:
    """Whether a possible conflict between two accesses is of that kind, or of its adjoint's."""
    if not (_follows_data(survey, a) or _follows_data(survey, b)):
        return False
    accesses = [site.stmt for site in survey.accesses[a.stmt.target] if site.loops]
    if all(stmt.op == "store" for stmt in accesses):
        return True
    zeroed = _zeroed_at_once(a.loops[0].body)
    return bool(a.stmt.target.channel & GRAD) and all(stmt in zeroed or _zeroes(stmt) for stmt in accesses)


def claim_gradients(stage: Block) -> Block:
    """Turns the loads of the conflicts that remain, with their stores of zero, into exchanges."""
    loop = parallel_loop(stage)
    zeroed = _zeroed_at_once(loop.body) if loop else {}
    if loop is None or not zeroed:
        return stage
    dependence = Dependence(Survey(stage))
    buffers = {load.target for load in zeroed if not loop.apart.covers(load.target)}
    contested = {buffer for buffer in buffers if any(dependence.conflicts(loop, buffer))}
    claims = {load: store for load, store in zeroed.items() if load.buffer in contested}

    class Claimer(Rewriter):
        def stmt(self, stmt: Stmt) -> None:
            if stmt in claims:
                args, dtypes = self.all(claims[stmt].args), [stmt.result.dtype]
                self.bind(stmt.results, self.b.emit("atomic", args, dtypes, (), stmt.buffer, Operator.EXCHANGE).results)
            elif stmt not in claims.values():
                super().stmt(stmt)

    return Claimer().run(stage) if claims else stage


def _follows_data(survey: Survey, site: Site) -> bool:
    atoms = (atom for index in site.stmt.indices for atom in survey.form(index).terms)
    return any(survey.level(atom) and atom not in survey.counters for atom in atoms)


def _zeroes(stmt: Stmt) -> bool:
    return stmt.op == "store" and stmt.args[-1] is const(0, stmt.target.dtype)


def _zeroed_at_once(body: Block) -> dict[Stmt, Stmt]:
    """Each load whose element is zeroed before its buffer is used again, with that store."""
    pairs = {}
    for block in (body, *(inner for stmt in body.walk() for inner in stmt.blocks)):
        latest: dict[object, Stmt] = {}
        for stmt in block.stmts:
            load = latest.pop(stmt.buffer, None)
            if stmt.blocks:
                latest.clear()
            elif stmt.op == "load":
                latest[stmt.buffer] = stmt
            elif load and _zeroes(stmt) and load.indices == stmt.indices:
                pairs[load] = stmt
    return pairs
