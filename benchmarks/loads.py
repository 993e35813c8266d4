"""The consumers for benchmarks/reliability.py. Each stops by itself, and runs in a process of its own."""

import contextlib
import http.client
import itertools
import multiprocessing
import resource
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import httpx
import numpy as np

from dataservice_client import DataLoaderClient, Unavailable
from tests.reliability.rigs import TRANSPORTS


@contextlib.contextmanager
def beside(load, *args):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as processes:
        yield processes.submit(load, *args)


def probe(port, done):
    """Return the seconds that /healthz takes, each time on a new connection, as a liveness probe asks."""
    waits = []
    while not done():
        began = time.perf_counter()
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=30)) as connection:
            connection.request("GET", "/healthz")
            assert connection.getresponse().status == 200
        waits.append(time.perf_counter() - began)
        time.sleep(0.01)
    return waits


def _endless(loader):
    return itertools.chain.from_iterable(itertools.repeat(loader))


def flat_out(url, seconds, may_stop=False):
    """One stream on each transport."""
    end = time.monotonic() + seconds

    def read(seed):
        options = {"transport": TRANSPORTS[seed], "seed": seed + 1, "batch_size": 64, "timeout": 3 if may_stop else 60}
        with DataLoaderClient(url, "train", **options) as loader, contextlib.suppress(*[Unavailable] * may_stop):
            for _ in _endless(loader):
                if time.monotonic() > end:
                    break

    with ThreadPoolExecutor() as threads:
        list(threads.map(read, range(len(TRANSPORTS))))


def many_ranks(url, world_size, steps):
    """A job in lockstep, over all transports. Returns its steps and reconnections."""
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    collective = threading.Barrier(world_size, timeout=120)

    def train(rank):
        options = {"rank": rank, "world_size": world_size, "transport": TRANSPORTS[rank % 3], "prefetch": 1}
        with DataLoaderClient(url, "train", timeout=120, **options) as loader:
            for _ in itertools.islice(_endless(loader), steps):
                collective.wait()
        return loader.stats.reconnects

    with ThreadPoolExecutor(world_size) as threads:
        return steps, sum(threads.map(train, range(world_size)))


def coming_and_going(url, seconds):
    """One stream that lasts, and a short job after another on each transport. Returns the streams and batches."""
    end = time.monotonic() + seconds

    def read(transport, steps, seeds):
        opened = batches = 0
        while time.monotonic() < end:
            with DataLoaderClient(url, "train", transport=transport, seed=next(seeds), batch_size=8) as loader:
                for _ in itertools.islice(_endless(loader), steps):
                    batches += 1
                    time.sleep(0.04)
                    if time.monotonic() > end:
                        break
            httpx.get(f"{url}/loaders/train/batches/{opened % 100}", timeout=60).raise_for_status()
            opened += 1
        return opened, batches

    seeds = itertools.count()
    with ThreadPoolExecutor() as threads:
        jobs = [threads.submit(read, *job, seeds) for job in (("http", None), *((each, 20) for each in TRANSPORTS))]
        return np.sum([job.result() for job in jobs], axis=0).tolist()


def large_requests(url, count):
    sampler = {"type": "SubsetSampler", "args": {"indices": np.random.default_rng(0).permutation(count)}}
    for rank, transport in enumerate(TRANSPORTS * 2):
        with DataLoaderClient(
            url, "many", sampler=sampler, rank=rank, world_size=6, tail="pad", transport=transport
        ) as loader:
            next(iter(loader))
