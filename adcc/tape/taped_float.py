"""Floats that the host read while a tape was open, and what became of them."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np


def _derived(operation: Callable[[Any, Any], Any], *, reflected: bool = False) -> Callable[[TapedFloat, Any], Any]:
    def method(self: TapedFloat, other: Any) -> Any:
        if not isinstance(other, int | float):
            return NotImplemented
        operands = (float(self), float(other) if isinstance(other, float) else other)
        result = operation(*(operands[::-1] if reflected else operands))
        return TapedFloat(result, self.owner) if isinstance(result, float) else result

    return method


def _in_place(operation: Callable[[Any, Any], Any], *, scales: bool) -> Callable[[TapedFloat, Any], Any]:
    def method(self: TapedFloat, other: Any) -> Any:
        if not hasattr(other, "__float__") or getattr(other, "ndim", None):
            return NotImplemented
        result = TapedFloat(operation(float(self), float(other)), self.owner, self.origin)
        result.slope = operation(self.slope, float(other)) if scales else self.slope
        result.is_update, result.is_partial = True, self.is_partial or isinstance(other, TapedFloat)
        return result

    return method


class TapedFloat(float):
    """A float that has a derivative on the tape named by `owner`, which plain Python cannot carry on.

    Only `x[i] += c` and its like keep the `origin`, with the `slope` by it, so that writing the result back can pass
    the gradient on. `is_partial` means that `c` was such a float too, and its own derivative is lost.
    """

    owner: object
    origin: object
    slope = 1.0
    is_update = False
    is_partial = False

    def __new__(cls, value: Any, owner: object, origin: object = None) -> TapedFloat:
        self = super().__new__(cls, value)
        self.owner, self.origin = owner, origin
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return float, (float(self),)

    def derive(self, result: Any) -> Any:
        """Marks a number that was computed from this one."""
        return TapedFloat(result, self.owner) if isinstance(result, float | np.floating) else result

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
        plain = [float(operand) if isinstance(operand, TapedFloat) else operand for operand in operands]
        return self.derive(getattr(ufunc, method)(*plain, **options))

    def item(self) -> TapedFloat:
        """Callers of a NumPy function expect a NumPy scalar."""
        return self

    def __pos__(self) -> TapedFloat:
        return self

    def __neg__(self) -> TapedFloat:
        return TapedFloat(-float(self), self.owner)

    def __abs__(self) -> TapedFloat:
        return TapedFloat(abs(float(self)), self.owner)

    __add__, __radd__ = _derived(operator.add), _derived(operator.add, reflected=True)
    __sub__, __rsub__ = _derived(operator.sub), _derived(operator.sub, reflected=True)
    __mul__, __rmul__ = _derived(operator.mul), _derived(operator.mul, reflected=True)
    __truediv__, __rtruediv__ = _derived(operator.truediv), _derived(operator.truediv, reflected=True)
    __mod__, __rmod__ = _derived(operator.mod), _derived(operator.mod, reflected=True)
    __pow__, __rpow__ = _derived(operator.pow), _derived(operator.pow, reflected=True)  # type: ignore[assignment]
    __iadd__, __isub__ = _in_place(operator.add, scales=False), _in_place(operator.sub, scales=False)
    __imul__, __itruediv__ = _in_place(operator.mul, scales=True), _in_place(operator.truediv, scales=True)
