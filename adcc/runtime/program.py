"""A kernel's IR bound to its fields, ready to launch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from adcc.ir.interpret import interpret
from adcc.ir.nodes import Buffer, Kernel, Role
from adcc.ir.verify import verify
from adcc.runtime.config import settings
from adcc.runtime.storage import Storage


class Program:
    """`fields` gives the storage of each field buffer; arrays come with each launch."""

    def __init__(self, kernel: Kernel, fields: Mapping[Buffer, Storage]) -> None:
        self.kernel = verify(kernel)
        self.fields = dict(fields)

    def launch(self, scalars: Sequence[Any] = (), arrays: Sequence[Storage] = ()) -> Sequence[Any]:
        """Runs the kernel, on this thread's tape if one is open, and returns the values of `kernel.results`.

        `scalars` are Python numbers for `kernel.params`; `arrays` are C-contiguous, one for each array buffer
        in the order of `kernel.buffers`. A scalar that does not fit its type raises `struct.error`.
        """
        buffers = [buffer for buffer in self.kernel.buffers if buffer.role is Role.ARRAY]
        bound = self.fields | dict(zip(buffers, arrays, strict=True))
        memory = {b.in_channel(c): a for b, s in bound.items() for c, a in enumerate(s.channels) if a is not None}
        seed = [settings.next_seed()] if self.kernel.seed else []
        return interpret(self.kernel, memory, [*scalars, *seed])

    def launch_adjoint(self, scalars: Sequence[Any] = (), arrays: Sequence[Storage] = ()) -> None:
        """`kernel.grad(...)`: adds to the gradients, from what the forward launch left in memory."""
        raise NotImplementedError
