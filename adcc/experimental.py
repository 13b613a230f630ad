"""`adcc.experimental`, under the name that programs import."""

from adcc.lang.kernel import real_func

__all__ = ["real_func"]
