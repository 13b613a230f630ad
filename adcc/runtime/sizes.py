"""Amounts of memory, as people write them."""

import numbers
import re

from adcc.ir.diagnostics import shown

_SIZE = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([kmgt])i?)?b?\s*", re.IGNORECASE)


def parse_size(size: object) -> int:
    """Bytes, from a number or a text such as "64MB". Units are powers of 1024. Raises ValueError."""
    amount = 0.0
    if isinstance(size, numbers.Real) and not isinstance(size, bool):
        amount = float(size)
    elif isinstance(size, str) and (match := _SIZE.fullmatch(size)):
        amount = float(match[1]) * 1024 ** " kmgt".index((match[2] or " ").lower())
    if not 1 <= amount < 2**63:
        raise ValueError(f"{shown(size)} is not an amount of memory")
    return int(amount)
