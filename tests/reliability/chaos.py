"""Four ranks in lockstep, with a seeded fault between their steps."""

import contextlib
import hashlib
import itertools
import os
import random
import signal
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from tests.batches import digest
from tests.reliability.proxy import Proxy
from tests.servers import eventually

RANKS = 4
_BATCH_BYTES = 4 * 224 * 224 * 3


def config(photos):
    transforms = [{"type": "RandomResizedCrop", "args": {"size": 224}}, {"type": "RandomHorizontalFlip"}]
    loader = {"dataset": "photos", "batch_size": 4, "shuffle": True, "transforms": transforms}
    return {"datasets": {"photos": {"type": "ImageFolder", "args": {"root": photos}}}, "loaders": {"train": loader}}


@dataclass
class Outcome:
    digests: list
    calm: list
    faults: Counter
    """Those that took effect."""
    steps: int
    reconnects: int


class _Faults:
    def __init__(self, server, proxies, transport, counts, seed):
        self._server, self._proxies, self._random = server, proxies, random.Random(seed)
        self._reach = 100 if transport == "shared" else 2 * _BATCH_BYTES
        self._due = [kind for kind, count in counts.items() for _ in range(count)]
        self._random.shuffle(self._due)
        self._hit = set()
        self.done = Counter()
        self.steps = self._calm_steps = 0

    @property
    def over(self):
        return self._calm_steps > 30  # By then, whatever was buffered before the last fault has been used up.

    def between_steps(self):
        self.steps += 1
        self._calm_steps = 0 if self._due or any(proxy.armed for proxy in self._proxies) else self._calm_steps + 1
        if not self._due or self.steps % 3:
            return
        kind, server = self._due[-1], self._server
        time.sleep(self._random.uniform(0, 0.005))
        if kind in ("cut", "silence"):
            if not (free := [proxy for proxy in self._proxies if not proxy.armed]):
                return
            how = "silence" if kind == "silence" else self._random.choice(["cut", "reset"])
            self._random.choice(free).fail_after(self._random.randrange(self._reach), how)
        elif kind == "server kill":
            server.kill()
            server.start()
        else:
            pid = self._random.choice(eventually(lambda: sorted(set(server.worker_pids()) - self._hit)))
            self._hit.add(pid)
            os.kill(pid, signal.SIGKILL if kind == "worker kill" else signal.SIGSTOP)
        self.done[self._due.pop()] += 1


def _read(loader, more):
    running = hashlib.sha256()
    with loader:
        for batch in itertools.chain.from_iterable(itertools.repeat(loader)):
            running.update(f"{loader.info.epoch} {loader.info.indices.tolist()} {digest(batch)}".encode())
            if not more():
                break
    return running.hexdigest()


def storm(server, transport, counts, seed):
    """`counts` says how many there are of "worker kill", "worker stop", "cut", "silence" and "server kill"."""
    with contextlib.ExitStack() as stack:
        proxies = [stack.enter_context(Proxy(server)) for _ in range(RANKS)]
        faults = _Faults(server, proxies, transport, counts, seed)
        collective = threading.Barrier(RANKS, faults.between_steps, timeout=170)
        options = {"world_size": RANKS, "transport": transport, "prefetch": 1}
        loaders = [proxy.client("train", rank=rank, **options) for rank, proxy in enumerate(proxies)]

        def train(loader):
            try:
                return _read(loader, lambda: collective.wait() < 0 or not faults.over)
            except BaseException:
                collective.abort()
                raise

        with ThreadPoolExecutor(RANKS) as threads:
            running = [threads.submit(train, loader) for loader in loaders]
        running.sort(key=lambda each: isinstance(each.exception(), threading.BrokenBarrierError))
        digests = [each.result() for each in running]
    calm = []
    for rank in range(RANKS):
        steps = itertools.count(1)
        calm.append(_read(server.client("train", rank=rank, world_size=RANKS), lambda s=steps: next(s) < faults.steps))
    return Outcome(digests, calm, faults.done, faults.steps, sum(loader.stats.reconnects for loader in loaders))
