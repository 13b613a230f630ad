"""Colours as 0xRRGGBB, and as red, green and blue between 0 and 1."""

from typing import Any

import numpy as np


def rgb_to_hex(c: Any) -> Any:
    """The three may be arrays."""
    red, green, blue = (np.clip(np.asarray(c[k]) * 255, 0, 255).astype(np.int32) for k in range(3))
    return red << 16 | green << 8 | blue


def hex_to_rgb(color: Any) -> tuple[Any, ...]:
    return tuple([(color >> shift & 255) / 255 for shift in (16, 8, 0)])
