"""Taichi's logging levels. adcc writes no log, so a level only answers `is_logging_effective`."""

from adcc.ir.diagnostics import shown
from adcc.lang.dtypes import ArgumentError
from adcc.parse.trace import error

TRACE, DEBUG, INFO, WARN, ERROR, CRITICAL = "trace", "debug", "info", "warn", "error", "critical"
_LEVELS = (TRACE, DEBUG, INFO, WARN, ERROR, CRITICAL, "off")
_chosen = {"level": INFO}


def _rank(level: str) -> int:
    if level not in _LEVELS:
        raise error("bad-option", f"{shown(level)} is not a logging level", "use one such as `ti.WARN`", ArgumentError)
    return _LEVELS.index(level)


def set_logging_level(level: str) -> None:
    _chosen["level"] = _LEVELS[_rank(level)]


def is_logging_effective(level: str) -> bool:
    return _rank(level) >= _rank(_chosen["level"])
