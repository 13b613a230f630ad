"""`adcc.algorithms`, under the name that programs import."""

from adcc.lang.library.algorithms import PrefixSumExecutor, parallel_sort

__all__ = ["PrefixSumExecutor", "parallel_sort"]
