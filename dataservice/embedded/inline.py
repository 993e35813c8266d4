"""`num_workers=0`: a worker's code, run on the calling thread when a batch is asked for."""

import os
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from dataservice.config.specs import parse
from dataservice.engine import planner
from dataservice.engine.budget import memory_file
from dataservice.engine.cache_file import CacheFile
from dataservice.engine.core import opening_frame
from dataservice.engine.recipe import Recipe, StreamRequest
from dataservice.engine.worker import Worker
from dataservice.seeding import preserved_globals
from dataservice.sources.base import Source
from dataservice_client import frames
from dataservice_client.arena import STRIDE, Arena
from dataservice_client.errors import from_json
from dataservice_client.transports.base import ChunkConnection
from dataservice_client.wire import Bytes

# The global generators, and the cache's file locks, are one for the whole process.
_turn = threading.RLock()


class _CallingProcess(Worker):
    def _initialise(self, function: Callable[[int], None], source: Source, seed: int) -> None:
        """There is no worker to initialise, as in torch."""


class InlineConnection(ChunkConnection):
    transport = "inline"
    objects = True

    def __init__(self, resolve: Callable[[StreamRequest], Recipe], cache: CacheFile, request: dict[str, Any]) -> None:
        self._arena = Arena(memory_file("batches", STRIDE), writable=True)
        weakref.finalize(self, os.close, self._arena.fd)
        self._chunks = self._make(_CallingProcess(cache, self._arena), resolve, parse(StreamRequest, request))

    def _make(
        self, worker: Worker, resolve: Callable[[StreamRequest], Recipe], request: StreamRequest
    ) -> Iterator[bytes | Bytes]:
        worker.learn("", resolve(request))
        outline = worker.open("")
        offset = planner.first_offset(outline, request.epoch, request.offset) if request.epochs != 0 else 0
        yield opening_frame(outline, offset)
        for step in worker.job("").walk(request.epoch, offset, request.epochs):
            if isinstance(step, planner.End):
                yield step.frame()
                continue
            made = worker.make("", [step], 0)
            if made.error:
                raise from_json(made.error)
            worked = sum(made.counts.get(name, 0) for name in ("read", "decode", "transform"))
            yield frames.notice("beat", {"counts": {**made.counts, "starved": worked}})
            yield self._arena.slot(0, made.edges[1])[made.edges[0] : made.edges[1]]

    def next_chunk(self) -> Bytes:
        with _turn, preserved_globals():
            chunk = next(self._chunks)
        return np.frombuffer(chunk, np.uint8) if isinstance(chunk, bytes) else chunk

    def interrupt(self) -> None:
        pass

    def close(self) -> None:
        pass
