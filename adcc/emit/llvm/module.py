"""An offloaded kernel as an LLVM module."""

from collections.abc import Sequence

from adcc.emit.abi import Layout
from adcc.emit.llvm.statements import Statements
from adcc.emit.llvm.text import Function, Module
from adcc.ir.nodes import Kernel


def emit_llvm(kernel: Kernel, symbol: str = "kernel") -> str:
    """Defines `i32 symbol(ptr args)`, which returns a status. See `stage_symbol` for running part of it."""
    module, layout = Module(), Layout(kernel)
    symbols = [stage_symbol(symbol, number, len(kernel.stages)) for number in range(len(kernel.stages))]
    for name, stage in zip(symbols, kernel.stages, strict=True):
        function = Function(module, name, "ptr %args")
        Statements(function, layout, "%args").block(stage)
        function.close()
    if symbols != [symbol]:
        join_stages(Function(module, symbol, "ptr %args"), symbols)
    return module.text()


def join_stages(whole: Function, symbols: Sequence[str]) -> None:
    """Ends the function with a call of each, until one fails."""
    for name in symbols:
        status = whole.call(name, "i32", "ptr %args")
        whole.leave_if(whole.get(f"icmp ne i32 {status}, 0"), status)
    whole.close()


def stage_symbol(symbol: str, stage: int, stages: int) -> str:
    return symbol if stages == 1 else f"{symbol}_stage{stage}"
