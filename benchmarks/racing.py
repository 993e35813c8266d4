"""Prepares the data for the headline benchmark, and times one contestant on it."""

import contextlib
import itertools
import json
import mmap
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil
from PIL import Image

from benchmarks.contestants import CORES, CROP
from benchmarks.memory import make_resident
from tests.servers import Server


def copy_out(source: Path, target: Path, count: int) -> Path:
    """Repeat a folder's images, as separate files, until there are `count`."""
    if not target.exists():
        for number, path in zip(range(count), itertools.cycle(sorted(source.glob("*/*")))):
            (target / path.parent.name).mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, target / path.parent.name / f"{number:06}{path.suffix}")
    return target


def large_photos(source: Path, target: Path, count: int) -> Path:
    """4000×3000 mosaics of photos enlarged twice, which gives files about as large as a phone's."""
    if not target.exists():
        photos, originals = itertools.cycle(sorted(source.glob("*/*"))), target.with_suffix(".originals") / "photos"
        originals.mkdir(parents=True, exist_ok=True)
        for number in range(16):
            canvas = Image.new("RGB", (4000, 3000))
            for corner in itertools.product(range(0, 4000, 1000), range(0, 3000, 750)):
                canvas.paste(Image.open(next(photos)).convert("RGB").resize((1000, 750)), corner)
            canvas.save(originals / f"{number}.jpg", quality=95)
        copy_out(originals.parent, target, count)
    return target


def decoded_bytes(root: Path) -> int:
    return sum(3 * (size := Image.open(path).size)[0] * size[1] for path in root.glob("*/*"))


def pss(pid: int) -> int:
    process = psutil.Process(pid)
    return sum(each.memory_full_info().pss for each in (process, *process.children(recursive=True)))


@dataclass
class Result:
    first: float
    """Images a second in the first epoch."""
    later: float
    """Images a second over all the others."""
    overall: float
    seconds: float
    cpu: float
    """The machine's CPU seconds for an image of the later epochs."""
    memory: int
    cache: dict[str, Any] = field(default_factory=dict)


@contextlib.contextmanager
def memory_cap(pids: Sequence[int], size: int | None) -> Iterator[None]:
    """Hold processes, and the file pages that they touch, to `size` bytes. This needs root."""
    if size is None:
        yield
        return
    old = Path("/sys/fs/cgroup/memory")
    ours = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
    parent = old / ours["memory"].lstrip("/") if old.exists() else old.parent / ours[""].lstrip("/")
    group = parent / f"dataservice-benchmark-{os.getpid()}"
    group.mkdir()
    try:
        (group / ("memory.limit_in_bytes" if old.exists() else "memory.max")).write_text(str(size))
        for pid in pids:
            (group / "cgroup.procs").write_text(str(pid))
        yield
    finally:
        for pid in (group / "cgroup.procs").read_text().split():
            (group.parent / "cgroup.procs").write_text(pid)
        group.rmdir()


def race(
    python: Path | str,
    loader: str,
    root: Path,
    *,
    jobs: int = 1,
    prepare: Callable[[], None] = make_resident,
    **options: Any,
) -> Result:
    command = [str(python), str(Path(__file__).with_name("contestants.py")), loader, str(root)]
    command += [f"--{name}={value}" for name, value in options.items()]
    with contextlib.ExitStack() as stack:
        errors = stack.enter_context(tempfile.TemporaryFile("w+"))
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": errors, "text": True}
        # -P: the benchmarks beside it must not shadow a library's modules.
        runs = [subprocess.Popen([command[0], "-P", *command[1:], f"--seed={n}"], **pipes) for n in range(jobs)]
        for run in runs:
            stack.enter_context(run)

        def line(run: Any, start: str) -> str:
            for text in run.stdout:
                if text.startswith(start):
                    return text
            errors.seek(0)
            raise RuntimeError(f"{loader} failed:\n{errors.read()[-3000:]}")

        for run in runs:
            line(run, "ready")
        prepare()
        for run in runs:
            print(file=run.stdin, flush=True)
        timed = [json.loads(line(run, "[{")) for run in runs]
        memory = sum(pss(run.pid) for run in runs)
    first, *later = timed[0]
    seconds = max(each[-1]["ended"] for each in timed) - min(each[0]["began"] for each in timed)
    images = sum(epoch["images"] for epoch in later)
    return Result(
        first=first["images"] / (first["ended"] - first["began"]),
        later=images / sum(epoch["ended"] - epoch["began"] for epoch in later),
        overall=sum(epoch["images"] for each in timed for epoch in each) / seconds,
        seconds=seconds,
        cpu=sum(epoch["cpu"] for epoch in later) / images,
        memory=memory,
    )


@contextlib.contextmanager
def serving(root: Path, flags: Sequence[Any] = (), **source: Any) -> Iterator[Server]:
    config = {"datasets": {"images": {"type": "ImageFolder", "args": {"root": root, **source}}}}
    with tempfile.TemporaryDirectory() as folder, Server(folder, config, *flags, workers=CORES) as server:
        yield server


def race_ours(
    root: Path, flags: Sequence[Any] = (), source: dict[str, Any] | None = None, cap: int | None = None, **options: Any
) -> Result:
    """Start a server, with a cold cache, and time its clients."""
    with serving(root, flags, **(source or {})) as server:
        with memory_cap([server.process.pid, *server.worker_pids()], cap):
            result = race(sys.executable, "dataservice", root, url=server.url, **options)
        result.cache = server.get("/status")["cache"]
        # Counted whole: PSS would leave out the pages of the cache that no worker has mapped yet.
        result.memory += outside_cache(server) + (0 if result.cache["on_disk"] else result.cache["used"])
        return result


def outside_cache(server: Server) -> int:
    """The PSS of a server and its workers, less the sample cache."""
    processes = map(psutil.Process, [server.process.pid, *server.worker_pids()])
    regions = (region for process in processes for region in process.memory_maps())
    return sum(region.pss for region in regions if not region.path.split(" ")[0].endswith("cache"))


def latency_and_memory(root: Path) -> dict[str, Any]:
    """Time new clients to their first batch, cold and warm, and watch the server's memory over 20 epochs."""
    options = {"batch_size": 64, "shuffle": True, "transforms": [{"type": name, "args": args} for name, args in CROP]}

    def first_batches(server: Server, seeds: range) -> float:
        times = []
        for seed in seeds:
            make_resident()
            began = time.perf_counter()
            with server.client("images", seed=seed, **options) as loader:
                next(iter(loader))
                times.append(time.perf_counter() - began)
            time.sleep(0.5)
        return statistics.median(times)

    with serving(root) as server:
        cold, memory = first_batches(server, range(1, 4)), []
        loop = psutil.Process(server.process.pid)
        with server.client("images", transport="http", **options) as loader:
            for _ in range(20):
                for _ in loader:
                    pass
                memory.append(outside_cache(server))
        costs = {}
        for transport in ("shared", "http", "websocket"):
            before = sum(loop.cpu_times()[:2])
            with server.client("images", transport=transport, **options) as loader:
                batches = sum(1 for _ in range(10) for _ in loader)
            spent = sum(loop.cpu_times()[:2]) - before
            costs[transport] = {"batch": spent / batches, "byte": spent / loader.stats.bytes}
            work = sum(loader.stats.server.get(name, 0) for name in ("read", "decode", "transform"))
            costs[transport]["worker"] = work / batches
        return {"cold": cold, "warm": first_batches(server, range(4, 13)), "memory": memory, "loop": costs}


def disk_limit(path: Path, span: int, size: int = 600 << 10) -> float:
    """Bytes a second of random reads of one image's size, eight at a time, past the page cache."""
    fd = os.open(path, os.O_RDONLY | os.O_DIRECT)

    def read(offsets: list[int]) -> None:
        with mmap.mmap(-1, size) as buffer:
            for offset in offsets:
                os.preadv(fd, [buffer], offset)

    offsets = random.Random(0).sample(range(1 << 20, span - size, size), min(2000, span // size // 2))
    began = time.perf_counter()
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(read, [offsets[start::8] for start in range(8)]))
    os.close(fd)
    return len(offsets) * size / (time.perf_counter() - began)
