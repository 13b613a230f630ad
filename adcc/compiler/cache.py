"""A bounded store of bytes on disk. Whatever goes wrong with it only costs time: nothing here raises."""

import contextlib
import hashlib
import os
import re
import threading
from pathlib import Path

from adcc._version import __version__

MAX_BYTES = 256 << 20

# Entries are spread over 16 folders by their first digit. Each has its share of the bound, so a write lists only one.
_FOLDERS = 16
_BLOCK_BYTES = 4096
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_OWN_FILE = re.compile(r"[0-9a-f]{64}(\.[0-9-]+\.tmp)?")


def directory() -> Path:
    """Where the entries are kept. It may not exist yet."""
    home = os.environ.get("XDG_CACHE_HOME", "")
    return Path(home if os.path.isabs(home) else os.path.expanduser("~/.cache"), "adcc")


def get(key: str | bytes) -> bytes | None:
    """What this version of adcc last stored under `key`, or None if it is missing or damaged."""
    path = _path(key)
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    checksum, data = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
    if checksum != _checksum(path, data):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # Eviction goes by last use.
    return data


def put(key: str | bytes, data: bytes) -> None:
    """Store `data` under `key`, which may be of any length, evicting the least recently used entries."""
    path = _path(key)
    draft = path.with_name(f"{path.name}.{os.getpid()}-{threading.get_native_id()}.tmp")
    try:
        # Entries hold code that will be run, so other users must not be able to write them.
        path.parent.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.parent.mkdir(mode=0o700, exist_ok=True)
        draft.write_bytes(_checksum(path, data) + data)
        draft.replace(path)
        _evict(path.parent)
    except OSError:
        with contextlib.suppress(OSError):
            draft.unlink()


def _path(key: str | bytes) -> Path:
    digest = hashlib.sha256(f"{__version__}\0".encode())
    digest.update(key.encode(errors="surrogatepass") if isinstance(key, str) else key)
    name = digest.hexdigest()
    return directory() / name[0] / name


def _checksum(path: Path, data: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + data).digest()


def _evict(folder: Path) -> None:
    files = []
    with os.scandir(folder) as listing:
        for file in listing:
            if _OWN_FILE.fullmatch(file.name):
                with contextlib.suppress(OSError):
                    status = file.stat()
                    files.append((status.st_mtime_ns, max(status.st_size, _BLOCK_BYTES), file.path))
    room = MAX_BYTES // _FOLDERS
    for _, size, path in sorted(files, reverse=True):
        room -= size
        if room < 0:
            with contextlib.suppress(OSError):
                os.unlink(path)
