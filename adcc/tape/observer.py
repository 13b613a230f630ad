"""What a recorder tells whoever wants more of a recording than its backward pass."""

from collections.abc import Sequence
from typing import Any

from adcc.runtime.storage import Storage
from adcc.tape.host_graph import Reads
from adcc.tape.steps import Custom, HostWrite, Launch


class Observer:
    """It may fill in a step's `given`, `caller` and `is_live`. This one does nothing."""

    is_quiet = False  # whether to keep kernels from printing

    def before_launch(self, step: Launch) -> None: ...

    def after_launch(self, step: Launch, results: Sequence[Any]) -> None: ...

    def before_adjoint(self, name: str) -> None:
        """For `kernel.grad(...)`, which is no step."""

    def before_custom(self, step: Custom) -> None: ...

    def after_custom(self, step: Custom) -> None: ...

    def before_read(self, storage: Storage, channel: int) -> None: ...

    def after_reads(self, step: Reads) -> None:
        """For the first of them. The step lists those that matter when the recorder is closed."""

    def after_write(self, step: HostWrite, number: Any) -> None:
        """`number` is what the user assigned."""
