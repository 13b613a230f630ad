"""Runs a kernel through its target's passes, and keeps what its variants have in common."""

from collections.abc import Mapping, Sequence
from functools import cached_property

from adcc.adjoint.overwrites import StageAdjoint
from adcc.adjoint.standalone import Standalone
from adcc.compiler.options import Options
from adcc.compiler.passes import PASSES, STAGING, Context, Pass, Unit, Variant
from adcc.compiler.probes import steering_stages
from adcc.emit.llvm.module import emit_llvm
from adcc.emit.llvm.target import Target, host_target
from adcc.ir.nodes import Block, Buffer, Kernel
from adcc.offload.cuda.tasks import DeviceKernel


class Pipeline:
    """`replacing` has passes to run in place of those of the same names."""

    def __init__(self, parsed: Kernel, options: Options, replacing: Mapping[str, Pass] | None = None) -> None:
        self.parsed = parsed
        self.options = options
        self.passes = {**PASSES[options.arch], **(replacing or {})}

    def with_options(self, options: Options) -> "Pipeline":
        """For another target, with the same stages."""
        other = Pipeline(self.parsed, options)
        other._staged = self._staged
        return other

    def after(self, name: str, variant: Variant, target: Target | None = None) -> Unit:
        """The product of a pass, or of the stage `parse`, `ir` or `offload`. The default CPU is this machine's."""
        names, staged = list(self.passes), len(STAGING)
        stops = {"parse": 0, "ir": staged, "offload": len(names)}
        stop = stops[name] if name in stops else names.index(name) + 1
        context = Context(self.options, variant, (target or host_target()).vector_bits)
        if stop < staged:
            return self._run(names[:stop], Unit(self.parsed), context)
        return self._run(names[staged:stop], self._staged, context)

    def llvm(self, variant: Variant, target: Target, symbol: str = "kernel") -> str:
        return emit_llvm(self.after("offload", variant, target).kernel, symbol)

    def device_kernel(self, variant: Variant) -> DeviceKernel:
        device = self.after("offload", variant).device
        assert device is not None, "the options are not those of CUDA"
        return device

    @property
    def staged(self) -> Kernel:
        return self._staged.kernel

    @property
    def stage_adjoints(self) -> list[StageAdjoint]:
        return self.adjoints_following(frozenset())

    def adjoints_following(self, followed: frozenset[Buffer]) -> list[StageAdjoint]:
        return self._staged.adjoints(followed)

    @property
    def adjoint(self) -> Kernel:
        return self.after("adjoint", Variant("adjoint")).kernel

    @property
    def standalone(self) -> Standalone:
        return self._staged.standalone

    @cached_property
    def steering(self) -> Sequence[Block]:
        return steering_stages(self.parsed)

    @cached_property
    def _staged(self) -> Unit:
        return self._run(list(STAGING), Unit(self.parsed), Context(self.options))

    def _run(self, names: list[str], unit: Unit, context: Context) -> Unit:
        for name in names:
            unit = self.passes[name](unit, context)
        return unit
