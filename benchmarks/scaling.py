"""Measures what replicas give, on loopback: speed, failover, and caches that add up.

    python -m benchmarks.scaling [--images FOLDER]

Speed is measured on a dataset that waits rather than computes, so that a small machine can show it. With `--images`,
a folder of JPEGs, it also measures the CPU time and the bytes that an image costs, from which clusters are sized.
"""

import argparse
import hashlib
import json
import os
import signal
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import psutil

from dataservice_client import DataLoaderClient
from tests.servers import Server

Row = tuple[str, str, str]
CACHE_BYTES, SAMPLE_BYTES = 64 << 20, 128 * 128 * 3
CODE = """
import os, time
import numpy as np

class Remote:
    def __init__(self, length, seconds, deterministic=False):
        self.length, self.deterministic = length, deterministic
        self.seconds = seconds * float(os.environ["SLOWNESS"])

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        time.sleep(self.seconds)
        return {"image": np.full((128, 128, 3), index % 251, np.uint8), "label": index}
"""
CROP = [{"type": "RandomResizedCrop", "args": {"size": 224}}, {"type": "RandomHorizontalFlip"}]


def remote(length: int, seconds: float, **more: Any) -> dict[str, Any]:
    return {"type": "remote.Remote", "args": {"length": length, "seconds": seconds, **more}}


@contextmanager
def replicas(datasets: dict[str, Any], slowness: list[int], cache: int) -> Iterator[list[Server]]:
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        Path(folder, "remote.py").write_text(CODE)
        (config := Path(folder, "config.yaml")).write_text(json.dumps({"datasets": datasets}))
        servers = [
            Server(Path(folder, str(number)), config, "--cache-size", cache, env={"SLOWNESS": str(slow)}, wait=False)
            for number, slow in enumerate(slowness)
        ]
        for server in servers:
            stack.callback(server.kill)
        for server in servers:
            server.wait_until_ready()
        yield servers


def client(servers: list[Server], name: str, batch_size: int = 16, **options: Any) -> DataLoaderClient:
    urls = [server.url for server in servers]
    return DataLoaderClient(urls, name, batch_size=batch_size, shuffle=True, transport="http", **options)


def rate(loader: DataLoaderClient, warm_up: float = 1.0, seconds: float = 5.0) -> float:
    with loader:
        began, marks = time.perf_counter(), []
        for _ in loader:
            if (now := time.perf_counter() - began) > warm_up:
                marks.append((now, loader.stats.samples))
            if now > warm_up + seconds:
                break
    return (marks[-1][1] - marks[0][1]) / (marks[-1][0] - marks[0][0])


def speed(servers: list[Server], slow: Server) -> Iterator[Row]:
    one = rate(client(servers[:1], "long"))
    yield "1 replica, 2 workers, 4 ms a sample", f"{one:,.0f} samples/s", ""
    yield "4 replicas, by steps", f"{rate(client(servers, 'long')) / one:.2f}×", "at least 3.5×"
    one_by_rows = rate(client(servers[:1], "long-rows", 64, seed=1))
    yield (
        "4 replicas, by rows, all misses",
        f"{rate(client(servers, 'long-rows', 64)) / one_by_rows:.2f}×",
        "at least 3.5×",
    )
    yield "3 replicas and one 5× slower", f"{rate(client([*servers[:3], slow], 'long'), 3) / one:.2f}×", "3.2× at best"


def epoch(loader: DataLoaderClient, victim: Server | None = None, fault: int = 0) -> tuple[str, float]:
    """Return a digest of an epoch, and the longest wait for a batch after its middle, where the fault comes."""
    digest, longest = hashlib.sha256(), 0.0
    with loader:
        middle, asked_at = len(loader) // 2, 0.0
        for step, batch in enumerate(loader):
            longest = max(longest, time.perf_counter() - asked_at) if step > middle else 0.0
            digest.update(batch["image"].tobytes() + batch["label"].tobytes())
            if victim and step == middle:
                victim.process.send_signal(fault)
            asked_at = time.perf_counter()
    return digest.hexdigest(), longest


def failover(servers: list[Server]) -> Iterator[Row]:
    victim = servers[1]
    for name, by in (("short", "steps"), ("short-rows", "rows")):
        expected = epoch(client(servers[3:], name))[0]
        for fault, what in ((signal.SIGSTOP, "frozen"), (signal.SIGKILL, "killed")):
            digest, stall = epoch(client(servers[:3], name), victim, fault)
            same = "same bytes" if digest == expected else "OTHER BYTES"
            yield f"1 of 3 {what} mid-epoch, by {by}", f"{stall:.2f} s stall, {same}", "under 2 s"
            victim.kill()
            victim.start()


def hit_rate(servers: list[Server], number: int) -> str:
    with client(servers, "large", 64) as loader:
        loader.set_epoch(number)
        for _ in loader:
            pass
    counts = loader.stats.server
    return f"{counts['hits'] / (counts['hits'] + counts.get('misses', 0)):.1%}"


def caches(servers: list[Server]) -> Iterator[Row]:
    hit_rate(servers, 0)
    yield "Hits in epoch 2: 4 replicas, data 4× one cache", hit_rate(servers, 1), "at least 90%"
    yield "Hits after losing one of them", hit_rate(servers[:3], 2), "75% at best"


def cpu_seconds(servers: list[Server]) -> float:
    roots = [psutil.Process(server.process.pid) for server in servers]
    return sum(sum(each.cpu_times()[:2]) for root in roots for each in (root, *root.children()))


def image_cost(folder: Path, count: int, cache: int) -> Row:
    dataset = {"type": "ImageFolder", "args": {"root": str(folder.resolve())}}
    with replicas({"images": dataset}, [1] * count, cache) as servers:
        with client(servers, "images", 64, transforms=CROP, drop_last=True) as loader:
            marks = []
            for seconds in (1, 4):
                began = time.perf_counter()
                while time.perf_counter() - began < seconds:
                    for _ in loader:
                        pass
                loops = sum(sum(psutil.Process(server.process.pid).cpu_times()[:2]) for server in servers)
                marks.append((loader.stats.samples, cpu_seconds(servers), loops, time.process_time()))
        images, *spent = (after - before for before, after in zip(*marks, strict=True))
        total, loop, trainer = (1e6 * seconds / images for seconds in spent)
        held = (
            sum(server.get("/status")["cache"]["used"] for server in servers)
            / servers[0].get("/datasets/images")["length"]
        )
    result = f"{total:,.0f} µs in replicas ({loop:.0f} in their event loops), {trainer:.0f} µs in the client"
    result += f", {loader.stats.bytes / loader.stats.samples / 1e3:.0f} kB sent"
    case = f"CPU for an image, {count} replica{'s' * (count > 1)}, {'cached' if cache else 'no cache'}"
    return case, result + (f", {held / 1e3:.0f} kB cached" if cache else ""), ""


def measure(images: Path | None) -> Iterator[Row]:
    datasets = {
        "long": remote(10**6, 0.004),
        "long-rows": remote(10**6, 0.004, deterministic=True),
        "short": remote(1600, 0.004),
        "short-rows": remote(1600, 0.004, deterministic=True),
    }
    with replicas(datasets, [1, 1, 1, 1, 5], CACHE_BYTES) as servers:
        yield from speed(servers[:4], servers[4])
        yield from failover(servers[:4])
    large = remote(4 * CACHE_BYTES // SAMPLE_BYTES, 0, deterministic=True)
    with replicas({"large": large}, [1] * 4, CACHE_BYTES) as servers:
        yield from caches(servers)
    for count, cache in ((1, 0), (1, 4 << 30), (4, 2 << 30)) if images else ():
        yield image_cost(images, count, cache)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--images", type=Path, help="a few hundred JPEGs or a few thousand")
    images = parser.parse_args().images
    print(f"{os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}\n\n| Case | Measured | Goal |\n|---|---|---|")
    for row in measure(images):
        print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
