"""Writes files so that a reader sees the old contents or the new, never a part."""

import contextlib
import errno
import os
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from adcc.driver.failures import bad_input
from adcc.ir.diagnostics import AdccError


@contextlib.contextmanager
def atomic_file(path: Path | str) -> Iterator[BinaryIO]:
    """Makes missing folders. A link is followed, and a device or a pipe is written in place."""
    check_writable(path)
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".adcc-{secrets.token_hex(6)}.tmp")
    try:
        if os.path.exists(path) and not os.path.isfile(path):
            with open(path, "wb") as file:
                yield file
            return
        target.parent.mkdir(parents=True, exist_ok=True)
        with open(draft, "xb") as file:
            yield file
        os.replace(draft, target)
    except OSError as failure:
        raise _unwritable(path, failure.strerror or str(failure)) from None
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def write_atomically(path: Path | str, content: str | bytes) -> None:
    with atomic_file(path) as file:
        file.write(content.encode(errors="backslashreplace") if isinstance(content, str) else content)


def check_writable(path: Path | str) -> None:
    """Refuses a file that plainly cannot be written. Call it before long work."""
    if os.path.isdir(path):
        raise _unwritable(path, "it is a folder")
    if os.path.exists(path):
        if not os.access(path, os.W_OK):
            raise _unwritable(path, os.strerror(errno.EACCES))
        return
    folder = next(parent for parent in Path(path).absolute().parents if os.path.exists(parent))
    if not folder.is_dir():
        raise _unwritable(path, f"{folder.name} is not a folder")
    if not os.access(folder, os.W_OK | os.X_OK):
        raise _unwritable(path, os.strerror(errno.EACCES))


def _unwritable(path: Path | str, reason: str) -> AdccError:
    return bad_input("unwritable", f"cannot write {path}: {reason}", "choose another place for the output")
