"""How much of the machine this process may use."""

import ctypes
import math
import mmap
import os
import resource
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

_LIBC = ctypes.CDLL(None)
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4


def _limits(root: Path, membership: Path, controller: str, name: str) -> Iterator[list[str]]:
    """Yield the words of the file `name` in this process's cgroup and in each one above it, v1 or v2."""
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            for folder in (group, *group.parents):
                if (file := root / controllers / folder / name).exists():
                    yield file.read_text().split()


def machine_memory(root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> int:
    """What this process and its children may use together."""
    found = [psutil.virtual_memory().total]
    for name in ("memory.max", "memory.high", "memory.limit_in_bytes"):
        found += [int(words[0]) for words in _limits(root, membership, "memory", name) if words[0] != "max"]
    return min(found)


def memory_limit() -> int:
    addresses = resource.getrlimit(resource.RLIMIT_AS)[0]
    return machine_memory() if addresses == resource.RLIM_INFINITY else min(machine_memory(), addresses // 2)


def private_bytes(pid: int) -> int:
    """A process's resident memory without mapped files, so without the cache and the slots. 0 if that is unknown."""
    try:
        with open(f"/proc/{pid}/statm", "rb", buffering=0) as file:
            _, resident, shared, *_ = map(int, file.read().split())
    except (OSError, ValueError):
        return 0
    return (resident - shared) * mmap.PAGESIZE


def usable_cpus(root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> int:
    found = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    old = (_limits(root, membership, "cpu", f"cpu.cfs_{name}_us") for name in ("quota", "period"))
    quotas = [*_limits(root, membership, "cpu", "cpu.max"), *(a + b for a, b in zip(*old, strict=True))]
    found += [math.ceil(int(quota) / int(period)) for quota, period in quotas if quota not in ("max", "-1")]
    return min(found)


@dataclass(frozen=True)
class Budget:
    """Bytes for finished batches (`slots`) and for the in-memory sample cache."""

    slots: int
    cache: int

    @classmethod
    def divide(cls, memory: int | None = None, cache: int | None = None) -> "Budget":
        """Divide `memory`, by default half of the limit. An explicit `cache` comes out of it, or adds to a default."""
        if memory is None:
            memory = min(memory_limit() // 2, psutil.virtual_memory().available * 3 // 4)
            return cls(memory // 4, memory - memory // 4 if cache is None else cache)
        cache = memory - memory // 4 if cache is None else cache
        return cls(memory - cache, cache)


def tune_malloc(*, map_from: int | None, keep: int) -> None:
    """Have glibc reuse `keep` freed bytes: by default, every large block gets new pages, at five times the cost."""
    if mallopt := getattr(_LIBC, "mallopt", None):
        mallopt(*((_M_MMAP_THRESHOLD, map_from) if map_from else (_M_MMAP_MAX, 0)))
        mallopt(_M_TRIM_THRESHOLD, keep)
