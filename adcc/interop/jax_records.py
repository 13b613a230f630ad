"""The side of JAX's callbacks that has NumPy's arrays, or a GPU's.

JAX may repeat a callback or drop it, so none can hand a record to another. The forward one returns a digest of all
that decided its result. The backward one looks that up among the calls that are kept, and failing that runs forward
again, which must give the same digest.
"""

from __future__ import annotations

import hashlib
from collections import OrderedDict
from typing import Any, NamedTuple

import numpy as np

from adcc.interop.calls import Call
from adcc.interop.functions import Function, Spec, Template
from adcc.interop.isolation import lock
from adcc.interop.kept import allowance
from adcc.parse.trace import error
from adcc.runtime import memory

DIGEST = Spec((16,), np.dtype(np.uint8))
_KEPT_CALLS = 64


class Operands(NamedTuple):
    """Arrays of JAX's or of NumPy's. `key` holds the words of a random key, or is None."""

    inputs: Any
    key: Any


class Records:
    """One function's calls. JAX never says that one is done with, so a backward pass is taken as a hint."""

    def __init__(self, function: Function) -> None:
        self._function = function
        self._waiting: OrderedDict[bytes, Call] = OrderedDict()  # for their first derivative
        self._waiting_bytes = 0
        self._used: OrderedDict[bytes, Call] = OrderedDict()

    def evaluate(self, template: Template, operands: Operands) -> list[np.ndarray]:
        return self._call(template, operands.key).forward(operands.inputs, reverses=False)

    def record(self, template: Template, operands: Operands, *, is_quiet: bool = False) -> list[np.ndarray]:
        """The digest, and then the outputs."""
        call, digest = self._call(template, operands.key), hashlib.sha256()

        def note(*facts: Any) -> None:
            for fact in facts:
                if not memory.is_array(fact):
                    digest.update(repr(fact).encode())
                else:
                    digest.update(fact.digest() if memory.on_device(fact) else np.ascontiguousarray(fact).data)

        note(*operands.inputs, operands.key)
        with lock:
            outputs = call.forward(operands.inputs, reverses=True, note=note, is_quiet=is_quiet)
            name = digest.digest()[: DIGEST.shape[0]]
            self._take(name)
            self._waiting[name] = call
            self._waiting_bytes += call.nbytes
            while len(self._waiting) > _KEPT_CALLS and self._waiting_bytes > allowance() // 4:
                self._take(next(iter(self._waiting)))
        return [np.frombuffer(name, np.uint8), *outputs]

    def find(self, template: Template, digest: np.ndarray, operands: Operands) -> Call:
        """For a derivative. Of the calls that have had one, only the latest keeps its tape, as `jacrev` needs."""
        name = memory.to_host(digest).tobytes()
        with lock:
            if self._used and (latest := next(reversed(self._used))) != name:
                self._used[latest].shelf.clear()
            if name not in self._waiting and name not in self._used:
                self.record(template, operands, is_quiet=True)
            if (call := self._take(name)) is None:
                message = f"`{self._function.name}`, or a field that it uses, has changed since the forward pass"
                raise error("impure", message, "make whatever changes one of its inputs")
            self._used[name] = call
            if len(self._used) > _KEPT_CALLS:
                self._used.popitem(last=False)
            return call

    def _take(self, name: bytes) -> Call | None:
        if name not in self._waiting:
            return self._used.pop(name, None)
        self._waiting_bytes -= self._waiting[name].nbytes
        return self._waiting.pop(name)

    def _call(self, template: Template, key: np.ndarray | None) -> Call:
        name = self._function.name
        first = None
        if key is not None:
            first = int.from_bytes(hashlib.sha256(memory.to_host(key).tobytes()).digest()[:8], "little")

        def seed_of(number: int) -> int:
            if first is None:
                message = f"`{name}` draws random numbers, so under JAX it needs a key"
                raise error("no-random-key", message, "pass `key=jax.random.key(0)`, and split it for each new call")
            return (first + number) % 2**64

        return Call(self._function, template, seed_of)
