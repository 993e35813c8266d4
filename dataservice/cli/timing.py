"""Times a loader as a trainer on the server's host would see it: through the engine, shared memory and the client."""

import asyncio
import functools
import json
import socket
import time
from typing import Any

from dataservice.cli.local import opened
from dataservice.cli.terminal import Advance
from dataservice.config.context import progress
from dataservice.config.specs import parse
from dataservice.engine import forking, same_host
from dataservice.engine.child import in_child
from dataservice.engine.core import Session
from dataservice.engine.recipe import StreamRequest
from dataservice.server.service import Service
from dataservice_client.errors import WorkerError
from dataservice_client.loader import BaseLoader
from dataservice_client.stats import CAUSES, bottleneck, verdict
from dataservice_client.transports.base import Connection, Dial
from dataservice_client.transports.shared import SharedConnection


class _Trainer(BaseLoader):
    """A loader with one connection, which runs on from epoch to epoch."""

    def __init__(self, sock: socket.socket, name: str, options: dict[str, Any]) -> None:
        self._unused = [sock]
        super().__init__(
            name, options, rank=0, world_size=1, framework="numpy", device=None, timeout=None, prefetch=None
        )

    def _dial(self) -> Dial:
        return self._connect

    def _connect(self, request: dict[str, Any]) -> Connection:
        if not self._unused:
            raise WorkerError("the stream broke off during the measurement")
        return SharedConnection(self._unused.pop(), "", request, None)


def _phase(trainer: _Trainer, name: str, seconds: float, step_time: float) -> dict[str, Any]:
    """Read for `seconds`, not counting start-up. The phase "first epoch" also ends with its epoch."""
    stats, whole = trainer.stats, False
    before, began = stats.totals(), time.perf_counter()
    batches, samples, size, elapsed = stats.batches, stats.samples, stats.bytes, 0.0
    while elapsed < seconds and not (whole and name == "first epoch"):
        delivered = stats.batches
        for _ in trainer:
            if step_time:
                time.sleep(step_time)
            if stats.batches == 1:
                began += stats.startup_seconds
            elapsed = time.perf_counter() - began
            progress(name, int(1000 * elapsed), int(1000 * seconds))
            if elapsed >= seconds and not trainer.info.state["finished"]:
                break
        else:
            whole = True
        if stats.batches == delivered:
            break
    split, counts = (
        stats.since(before),
        {key: stats.server.get(key, 0) - before.get(key, 0) for key in ("hits", "misses")},
    )
    return {
        "name": name,
        "whole_epoch": whole,
        "seconds": elapsed,
        "batches": stats.batches - batches,
        "samples": stats.samples - samples,
        "samples_per_second": (stats.samples - samples) / (elapsed or 1),
        "bytes_per_second": (stats.bytes - size) / (elapsed or 1),
        "cache_hit_rate": counts["hits"] / lookups if (lookups := sum(counts.values())) else None,
        "split": {cause: split[cause] for cause in CAUSES},
        "bottleneck": bottleneck(split),
        "verdict": verdict(split, stats.transport, split["finish"]),
    }


def _train(trainer: _Trainer, seconds: float, step_time: float) -> list[dict[str, Any]]:
    """The first epoch fills the cache, so the later ones are timed apart from it."""
    first = _phase(trainer, "first epoch", seconds, step_time)
    if first["whole_epoch"] and first["batches"]:
        return [first, _phase(trainer, "later epochs", seconds, step_time)]
    return [first]


async def measure(
    service: Service, name: str, options: dict[str, Any], seconds: float, step_time: float, advance: Advance
) -> dict[str, Any]:
    """Serve from this process, to a trainer in another."""
    spec = service.catalog.loader(name).spec
    await opened(service, spec.dataset, advance)

    def begin(request: bytes) -> Session:
        return service.session(parse(StreamRequest, json.loads(request)), "shared")

    ours, theirs = socket.socketpair()
    with theirs:
        forking.keep_open_descriptors()
        serving = asyncio.create_task(same_host.serve(service.engine, ours, lambda _: True, begin))
        train = functools.partial(_train, _Trainer(theirs, name, options), seconds, step_time)
        try:
            phases = await in_child(train, "measuring", lambda now: advance(now["what"], now["done"], now["total"]))
        finally:
            serving.cancel()
            await asyncio.wait([serving])
    workers, batch_size = service.engine.pool(spec.pool).size, options.get("batch_size", spec.batch_size)
    return {"loader": name, "dataset": spec.dataset, "workers": workers, "batch_size": batch_size, "phases": phases}
