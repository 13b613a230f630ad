"""How many cores, and how much memory, this process may use."""

import math
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath


def available_cores(root: Path = Path("/")) -> int:
    """The cores in the affinity mask, or fewer if a control group under `root` allows less CPU time than that."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = [_quota(group) for group in _control_groups(root, "cpu")]
    return min([cores, *(quota for quota in quotas if quota > 0)])


def available_memory(root: Path = Path("/")) -> int:
    """The bytes that the system can still give, or fewer if a control group under `root` allows less."""
    reported = re.search(r"MemAvailable:\s*(\d+) kB", _read(root / "proc/meminfo"))
    free = int(reported[1]) * 1024 if reported else os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
    for group in _control_groups(root, "memory"):
        limit = (_read(group / "memory.max") or _read(group / "memory.limit_in_bytes")).strip()
        used = (_read(group / "memory.current") or _read(group / "memory.usage_in_bytes")).strip()
        if limit.isdigit() and used.isdigit():
            cached = re.search(r"^inactive_file (\d+)", _read(group / "memory.stat"), re.MULTILINE)
            free = min(free, max(int(limit) - int(used) + (int(cached[1]) if cached else 0), 0))
    return free


def _control_groups(root: Path, controller: str) -> Iterator[Path]:
    """The folders of this process's groups and of their ancestors, whose limits apply too."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        controllers, _, group = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            path = PurePosixPath(group.lstrip("/"))
            for level in (path, *path.parents):
                yield root / "sys/fs/cgroup" / (controller if controllers else "") / level


def _quota(group: Path) -> int:
    """Cores' worth of time, rounded up, or 0 for no limit."""
    text = _read(group / "cpu.max") or f"{_read(group / 'cpu.cfs_quota_us')} {_read(group / 'cpu.cfs_period_us')}"
    try:
        time, period = map(int, text.split())
    except ValueError:
        return 0
    return math.ceil(time / period) if time > 0 and period > 0 else 0


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""
