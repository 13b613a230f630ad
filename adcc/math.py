"""`adcc.math`, under the name that programs import."""

from adcc.lang.math import *  # noqa: F403
from adcc.lang.math import __all__ as __all__
