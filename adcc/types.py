"""`adcc.types`, under the name that programs import."""

from adcc.lang.types import *  # noqa: F403
from adcc.lang.types import __all__ as __all__
