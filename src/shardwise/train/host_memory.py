"""How much memory this host has, or the container that the process runs in."""

import os
from contextlib import suppress
from pathlib import Path

import psutil

_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def host_memory() -> int:
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    for limit in _LIMITS:
        with suppress(OSError, ValueError):
            memory = min(memory, int(Path(limit).read_text()))
    return memory


def free_host_memory() -> int:
    """The page cache counts as free."""
    free = psutil.virtual_memory().available
    for limit in map(Path, _LIMITS):
        with suppress(OSError, ValueError, KeyError):
            used = dict(line.split() for line in limit.with_name("memory.stat").read_text().splitlines())
            free = min(free, int(limit.read_text()) - int(used.get("anon") or used["total_rss"]))
    return max(0, free)
