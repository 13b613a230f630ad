"""How constants are spelt."""

from adcc.emit.llvm.text import constant
from adcc.ir.types import F64


def test_zeros_keep_their_signs():
    assert [constant(zero, F64).name for zero in (0.0, -0.0, 0)] == [f"0x{bits:016X}" for bits in (0, 1 << 63, 0)]
