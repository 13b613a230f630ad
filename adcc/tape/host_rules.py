"""The slopes of what Python and NumPy compute from floats, with the kernels' conventions at ties.

Each takes complex operands too, since second derivatives come from a complex step.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

_Slopes = Callable[..., tuple[Any, ...]]


def _power(a: Any, b: Any) -> tuple[Any, Any]:
    return np.where(b == 0, 0, b * a ** (b - 1)), np.where(np.real(a) > 0, a**b * np.log(a), 0)


def _choice(takes_first: Callable[[Any, Any], Any]) -> _Slopes:
    def slopes(a: Any, b: Any) -> tuple[Any, Any]:
        is_first = takes_first(np.real(a), np.real(b)) | np.isnan(b)
        return 1.0 * is_first, 1.0 * ~is_first

    return slopes


def _sech_squared(a: Any) -> Any:
    decay = np.exp(-2 * a * np.where(np.real(a) < 0, -1, 1))
    return 4 * decay / (1 + decay) ** 2


def _linear(*factors: float) -> _Slopes:
    return lambda *operands: factors


SLOPES: dict[np.ufunc, _Slopes] = {
    np.add: _linear(1, 1),
    np.subtract: _linear(1, -1),
    np.negative: _linear(-1),
    np.positive: _linear(1),
    **dict.fromkeys([np.radians, np.deg2rad], _linear(np.pi / 180)),
    **dict.fromkeys([np.degrees, np.rad2deg], _linear(180 / np.pi)),
    np.multiply: lambda a, b: (b, a),
    np.divide: lambda a, b: (1 / b, -(a / b) / b),
    np.remainder: lambda a, b: (1, -np.floor_divide(np.real(a), np.real(b))),
    np.fmod: lambda a, b: (1, -np.trunc(np.real(a) / np.real(b))),
    **dict.fromkeys([np.power, np.float_power], _power),
    **dict.fromkeys([np.absolute, np.fabs], lambda a: (np.sign(np.real(a)),)),
    **dict.fromkeys([np.maximum, np.fmax], _choice(np.greater)),
    **dict.fromkeys([np.minimum, np.fmin], _choice(np.less)),
    np.square: lambda a: (2 * a,),
    np.reciprocal: lambda a: (-1 / a / a,),
    np.sqrt: lambda a: (0.5 / np.sqrt(a),),
    np.hypot: lambda a, b: (a / np.sqrt(a * a + b * b), b / np.sqrt(a * a + b * b)),
    **dict.fromkeys([np.exp, np.expm1], lambda a: (np.exp(a),)),
    np.log: lambda a: (1 / a,),
    np.log1p: lambda a: (1 / (1 + a),),
    np.log2: lambda a: (1 / (a * np.log(2)),),
    np.log10: lambda a: (1 / (a * np.log(10)),),
    np.sin: lambda a: (np.cos(a),),
    np.cos: lambda a: (-np.sin(a),),
    np.tan: lambda a: (1 / np.cos(a) ** 2,),
    np.sinh: lambda a: (np.cosh(a),),
    np.cosh: lambda a: (np.sinh(a),),
    np.tanh: lambda a: (_sech_squared(a),),
    np.arcsin: lambda a: (1 / np.sqrt((1 - a) * (1 + a)),),
    np.arccos: lambda a: (-1 / np.sqrt((1 - a) * (1 + a)),),
    np.arctan: lambda a: (1 / (1 + a * a),),
    np.arctan2: lambda a, b: (b / (a * a + b * b), -a / (a * a + b * b)),
}

# No derivative is lost through these.
STEPS = frozenset({np.floor, np.ceil, np.rint, np.trunc, np.sign, np.floor_divide, np.heaviside})


def scaled(derivative: Any, slope: Any) -> np.ndarray:
    """A zero derivative stays zero, whatever the slope."""
    return np.where(derivative == 0, 0.0, derivative * slope)


def slope_tangents(function: np.ufunc, operands: Sequence[Any], dots: Sequence[Any]) -> list[Any]:
    """How each slope changes as the operands move along `dots`."""
    changes: list[Any] = [0.0] * len(operands)
    for k, dot in enumerate(dots):
        if np.any(dot):
            step = 1e-20 * np.where(operands[k] == 0, 1e-20, abs(operands[k]))
            moved = SLOPES[function](*operands[:k], operands[k] + 1j * step, *operands[k + 1 :])
            changes = [
                change + scaled(dot, np.imag(slope) / step) for change, slope in zip(changes, moved, strict=True)
            ]
    return changes
