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
from dataservice_client.transports.base import Connection, Dial
from dataservice_client.transports.shared import SharedConnection


class _Trainer(BaseLoader):
    """A loader with one connection, which carries `epochs` epochs, or with None runs on."""

    def __init__(self, sock: socket.socket, name: str, options: dict[str, Any], epochs: int | None) -> None:
        self._unused, self.epochs = [sock], epochs
        super().__init__(
            name, options, rank=0, world_size=1, framework="numpy", device=None, timeout=None, prefetch=None
        )

    def _dial(self) -> Dial:
        return self._connect

    def _connect(self, request: dict[str, Any]) -> Connection:
        if not self._unused:
            raise WorkerError("the stream broke off during the measurement")
        return SharedConnection(self._unused.pop(), "", {**request, "epochs": self.epochs}, None)


def _train(trainer: _Trainer, phase: str, seconds: float, step_time: float) -> dict[str, Any]:
    """Read for `seconds`, not counting start-up, or until the trainer's epochs are over."""
    stats, began, elapsed, epochs = trainer.stats, time.perf_counter(), 0.0, 0
    while elapsed < seconds and epochs != trainer.epochs and (stats.batches or not epochs):
        for _ in trainer:
            if step_time:
                time.sleep(step_time)
            elapsed = time.perf_counter() - began - stats.startup_seconds
            progress(phase, int(1000 * elapsed), int(1000 * seconds))
            if elapsed >= seconds and not trainer.info.state["finished"]:
                break
        else:
            epochs += 1
    hits, misses = (stats.server.get(name, 0) for name in ("hits", "misses"))
    return {
        "name": phase,
        "whole_epochs": epochs,
        "seconds": elapsed,
        "batches": stats.batches,
        "samples": stats.samples,
        "samples_per_second": stats.samples / (elapsed or 1),
        "bytes_per_second": stats.bytes / (elapsed or 1),
        "cache_hit_rate": hits / (hits + misses) if hits + misses else None,
        "split": stats.split,
        "bottleneck": stats.bottleneck,
        "verdict": stats.verdict,
    }


async def measure(
    service: Service, name: str, options: dict[str, Any], seconds: float, step_time: float, advance: Advance
) -> dict[str, Any]:
    """Serve from this process, to a trainer in another. The first epoch fills the cache, so it is timed apart."""
    spec = service.catalog.loader(name).spec
    await opened(service, spec.dataset, advance)

    def begin(request: bytes) -> Session:
        return service.session(parse(StreamRequest, json.loads(request)), "shared")

    async def run(phase: str, epoch: int, epochs: int | None) -> dict[str, Any]:
        ours, theirs = socket.socketpair()
        with theirs:
            forking.keep_open_descriptors()
            serving = asyncio.create_task(same_host.serve(service.engine, ours, lambda _: True, begin))
            trainer = _Trainer(theirs, name, options, epochs)
            trainer.set_epoch(epoch)
            train = functools.partial(_train, trainer, phase, seconds, step_time)
            try:
                return await in_child(train, "measuring", lambda now: advance(now["what"], now["done"], now["total"]))
            finally:
                serving.cancel()
                await asyncio.wait([serving])

    phases = [await run("first epoch", 0, 1)]
    if phases[0]["whole_epochs"] and phases[0]["batches"]:
        phases.append(await run("later epochs", 1, None))
    workers, batch_size = service.engine.pool(spec.pool).size, options.get("batch_size", spec.batch_size)
    return {"loader": name, "dataset": spec.dataset, "workers": workers, "batch_size": batch_size, "phases": phases}
