"""`adcc run` on a whole script."""

from pathlib import Path
from typing import NamedTuple

from adcc.driver.profile import Profiler, Row
from adcc.driver.script import Script
from adcc.driver.session import Session
from adcc.lang import registry


class Executed(NamedTuple):
    """`idle_kernels` are those of a file that defines some and launches none."""

    status: int
    profile: list[Row] | None
    idle_kernels: list[str]


def execute_file(path: Path, session: Session, *, profile: bool) -> Executed:
    profiler = Profiler().start() if profile else None
    launched: set[str] = set()
    registry.compile_observers.append(lambda kernel, *_: launched.add(kernel.__name__))
    script = Script(path, session).run(as_main=True, keep_compilations=False)
    defined = [kernel.__name__ for kernel in registry.defined_kernels() if kernel._source.file == script.file]
    is_idle = not launched and script.exit_status is None
    return Executed(script.exit_status or 0, profiler.rows() if profiler else None, defined if is_idle else [])
