"""Picks the values that need no variable, so that one line of the user's is about one line of C++."""

from collections import Counter

from adcc.ir.nodes import Block, Buffer, Value
from adcc.ir.ops import OPS


def inlined_values(block: Block, uses: Counter[Value]) -> set[Value]:
    """Those without a name that the block uses once, and never in a loop's head, which is evaluated repeatedly."""
    end = len(block.stmts)
    written_out_at = dict.fromkeys(block.yields, end)  # for each value, where the statement that holds its use is
    next_write: dict[Buffer | None, int] = {}
    next_compound, inlined = end, set()
    for position, stmt in reversed(list(enumerate(block.stmts))):
        home = position
        if stmt.op in OPS or stmt.op == "load":
            value = stmt.result
            limit = end if stmt.op in OPS else min(next_compound, next_write.get(stmt.buffer, end))
            if not value.name and uses[value] == 1 and written_out_at.get(value, end + 1) <= limit:
                inlined.add(value)
                home = written_out_at[value]
        elif stmt.blocks:
            next_compound = position
        else:
            next_write[stmt.buffer] = position
        if not stmt.blocks or stmt.op == "if":
            written_out_at.update(dict.fromkeys(stmt.args, home))
    return inlined
