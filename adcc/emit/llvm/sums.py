"""Recognises the loops that only sum a derivative's products, which may be fused with their additions."""

from adcc.ir.nodes import Stmt
from adcc.ir.ops import OPS
from adcc.ir.rewrite import count_uses
from adcc.ir.types import F16
from adcc.offload.vectorise import static_trips

_FEWEST_TRIPS = 16


def scaled_sums(loop: Stmt) -> dict[Stmt, Stmt]:
    """Each `total + scale(a, b)` with its product, if such totals are all that a long loop without effects makes."""
    body = loop.body
    if (static_trips(*loop.args[:2]) or _FEWEST_TRIPS) < _FEWEST_TRIPS:
        return {}
    if not all(stmt.op in OPS or stmt.op == "load" for stmt in body.stmts):
        return {}
    sums, uses = {}, count_uses(body.stmts)
    for total, update in zip(body.params[1:], body.yields, strict=True):
        add = update.stmt
        if add is None or add.op != "add" or add.args[0] is not total or uses[total] + uses[update] > 1:
            return {}
        product = add.args[1].stmt
        if product not in body.stmts or product is None or product.op != "scale" or total.dtype is F16:
            return {}
        sums[add] = product
    return sums
