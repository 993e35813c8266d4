"""How much of the machine this process may use."""

import contextlib
import math
import mmap
import os
import resource
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil


def _limits(root: Path, membership: Path, controller: str, name: str) -> Iterator[list[str]]:
    """Yield the words of the file `name` in this process's cgroup and in each one above it, v1 or v2."""
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            for folder in (group, *group.parents):
                if (file := root / controllers / folder / name).exists():
                    yield file.read_text().split()


def memory_limit(root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> int:
    found = [psutil.virtual_memory().total]
    for name in ("memory.max", "memory.high", "memory.limit_in_bytes"):
        found += [int(words[0]) for words in _limits(root, membership, "memory", name) if words[0] != "max"]
    if (addresses := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
        found.append(addresses // 2)
    return min(found)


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


def memory_file(name: str, size: int) -> int:
    """Return a sparse file that has no name, so that nothing is left behind, and takes no room in /dev/shm."""
    if hasattr(os, "memfd_create"):
        fd = os.memfd_create(f"dataservice-{name}")
    else:
        with tempfile.TemporaryFile() as file:
            fd = os.dup(file.fileno())
    os.ftruncate(fd, size)
    return fd


def free_pages(pages: mmap.mmap, start: int, size: int) -> None:
    """Give a range of a mapped sparse file back to the system, where it can take one."""
    if hasattr(mmap, "MADV_REMOVE"):
        with contextlib.suppress(OSError):
            pages.madvise(mmap.MADV_REMOVE, start, size)
