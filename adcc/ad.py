"""`adcc.ad`, under the name that programs import."""

from adcc.lang.ad import *  # noqa: F403
from adcc.lang.ad import __all__ as __all__
