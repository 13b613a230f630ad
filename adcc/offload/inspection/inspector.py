"""The tasks that find whether iterations' claims clash. Each is a parallel loop or a few statements.

    fingerprint     hashes all that the claims depend on
    recall          looks that up among the earlier answers; if it is there, the next two do nothing
    mark            for each kind of claim in turn, writes to the claimed entries: 0, `SUMMED`, or the iteration's rank
    verify          finds in each claimed entry what it wrote there, or the iteration's own rank

Of two iterations that own one element, either may write last, and the other then notices. So the answer depends on
the data alone. A table is never cleared, and costs only what the loop touches.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from functools import partial

from adcc.ir.builder import Builder
from adcc.ir.iterations import rank
from adcc.ir.nodes import FALSE, Block, Buffer, Const, Role, Stmt, Value, const
from adcc.ir.prune import prune
from adcc.ir.rewrite import Rewriter
from adcc.ir.types import I32, U64
from adcc.offload.inspection.caution import Cautious
from adcc.offload.inspection.claims import Claim, Kind
from adcc.offload.inspection.fingerprints import Fingerprint
from adcc.offload.inspection.flags import Flag
from adcc.offload.inspection.foresight import Foresight

_MEMO_BITS = 10
_SUMMED = -1
_ROUNDS = ((Kind.READ,), (Kind.SUM, Kind.LAST_SUM), (Kind.OWN,))


def claims_of(foresight: Foresight, claims: Mapping[Stmt, Claim]) -> Block:
    """A slice in which each claim is a store of its kind to its entry."""

    def note(access: Stmt, copier: Rewriter) -> None:
        table, axes, kind = claims[access]
        copier.b.store(table, [axis.position(copier, access, before) for axis in axes], const(kind, table.dtype))

    before = [value for stmt in foresight.stage.stmts for value in stmt.results]
    return foresight.sliced({access: partial(note, access) for access in claims})


class Inspector:
    """Sets `serial` if the claims of the slice clash, or if it would fail. It does nothing if that is set already."""

    def __init__(self, sliced: Block, serial: Flag) -> None:
        self.sliced, self.serial, self.is_new = sliced, serial, Flag("is_new")
        self.fingerprint = Fingerprint(sliced)
        self.key = self.fingerprint.cell
        self.memo = Buffer("answers", U64, [const(1 << _MEMO_BITS)], Role.MEMO)

    def start(self, b: Builder) -> None:
        """For a task before the others."""
        self.fingerprint.start(b)

    def tasks(self) -> list[Block]:
        stores = [stmt for stmt in self.sliced.walk() if stmt.op == "store"]
        tasks = [*self.fingerprint.tasks(self.serial.is_clear), self._recall()]
        for kinds in _ROUNDS:
            if tables := dict.fromkeys(stmt.target for stmt in stores if _kind(stmt) in kinds):
                tasks.append(_Marker(self.sliced, kinds).task(self.is_new.is_set, list(tables)))
        return [*tasks, _Verifier(self.sliced, self.serial).task(self.is_new.is_set)]

    def remember(self, copier: Rewriter) -> None:
        """For a task after the others. An answer is one word, so launches on other threads cannot tear it."""
        b = copier.b

        def write() -> None:
            key = b.load(self.key, ())
            b.store(self.memo, self._slot(b, key), b.op("or", key, b.cast(self.serial.is_set(copier), U64)))

        b.branch(self.is_new.is_set(copier), write)

    def _slot(self, b: Builder, key: Value) -> list[Value]:
        return [b.cast(b.op("shr", key, 64 - _MEMO_BITS), I32)]

    def _recall(self) -> Block:
        copier = Rewriter()
        b = copier.b
        key = b.op("and", self.fingerprint.finish(copier), -2)
        b.store(self.key, (), key)
        answer, is_settled = b.op("xor", b.load(self.memo, self._slot(b, key)), key), self.serial.is_set(copier)
        self.is_new.set(b, b.op("and", b.op("gt", answer, 1), b.op("not", is_settled)))
        self.serial.set(b, b.op("or", b.op("eq", answer, 1), is_settled))
        return prune(b.finish())


def _kind(claim: Stmt) -> Kind:
    assert isinstance(claim.args[-1], Const)
    return Kind(claim.args[-1].value)


class _Ranked(Cautious):
    def iteration(self, indices: Sequence[Value]) -> None:
        self.rank = rank(self.b, self.bounds(self.outer), indices)
        super().iteration(indices)

    def mark(self, claim: Stmt) -> Value:
        kind = _kind(claim)
        return self.rank if kind is Kind.OWN else const(0 if kind is Kind.READ else _SUMMED, self.rank.dtype)


class _Marker(_Ranked):
    def __init__(self, sliced: Block, kinds: Collection[Kind]) -> None:
        super().__init__(sliced)
        self.kinds = kinds

    def stmt(self, stmt: Stmt) -> None:
        if stmt.op != "store":
            super().stmt(stmt)
        elif _kind(stmt) in self.kinds:
            self.b.branch(
                self.can_reach(stmt), partial(self.b.store, stmt.target, self.all(stmt.indices), self.mark(stmt))
            )


class _Verifier(_Ranked):
    def __init__(self, sliced: Block, serial: Flag) -> None:
        super().__init__(sliced)
        self.serial = serial

    def stmt(self, stmt: Stmt) -> None:
        if stmt.op != "store":
            return super().stmt(stmt)
        b = self.b

        def holds() -> Value:
            entry = b.load(stmt.target, self.all(stmt.indices))
            may_be_own = _kind(stmt) in (Kind.READ, Kind.LAST_SUM)
            return b.op("or", b.op("eq", entry, self.mark(stmt)), b.op("eq", entry, self.rank) if may_be_own else FALSE)

        self.require(b.choose(self.can_reach(stmt), holds, FALSE))
        return None

    def iteration(self, indices: Sequence[Value]) -> None:
        super().iteration(indices)
        self.b.branch(self.b.op("not", self.is_sound), partial(self.serial.set, self.b))
