"""`num_workers=0`: a worker's code, run on the calling thread when a batch is asked for."""

import contextlib
import os
import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from dataservice.config.specs import parse
from dataservice.embedded.definition import Definition
from dataservice.embedded.node_cache import Cache
from dataservice.engine import planner
from dataservice.engine.core import opening_frame
from dataservice.engine.job import Job
from dataservice.engine.memory_files import memory_file
from dataservice.engine.recipe import StreamRequest
from dataservice.engine.worker import Worker
from dataservice.seeding import preserved_globals
from dataservice.sources.base import Source
from dataservice_client import frames
from dataservice_client.arena import STRIDE, Arena
from dataservice_client.errors import StorageError
from dataservice_client.transports.base import ChunkConnection
from dataservice_client.wire import Bytes

_BEAT_SECONDS = 0.25
# The global generators, and the cache's file locks, are one for the whole process.
_turn = threading.RLock()


def _renew_turn() -> None:
    global _turn
    _turn = threading.RLock()


os.register_at_fork(after_in_child=_renew_turn)


class CallingProcess(Worker):
    """One rank's job, in this process."""

    def __init__(self, definition: Definition, cache: Cache, request: StreamRequest) -> None:
        self.arena = Arena(memory_file("batches", STRIDE), writable=True)
        weakref.finalize(self, os.close, self.arena.fd)
        super().__init__(cache.file, self.arena)
        self._needs = definition, cache
        self.learn("", definition.recipe(request))
        with _turn, preserved_globals():
            job = self.job("")
            self.outline, self.pipeline = job.outline(), job.pipeline
        weakref.finalize(self, job.close).atexit = False

    def _initialise(self, function: Callable[[int], None], source: Source, seed: int) -> None:
        """There is no worker to initialise, as in torch."""


class InlineConnection(ChunkConnection):
    transport = "inline"
    objects = True

    def __init__(self, definition: Definition, cache: Cache, request: dict[str, Any]) -> None:
        self._chunks = _make(definition, cache, parse(StreamRequest, request))

    def next_chunk(self) -> Bytes:
        try:
            chunk = next(self._chunks)
        except OSError as error:  # A stream would take it for a cut connection, and try again for ever.
            raise StorageError(f"cannot make a batch: {error}") from error
        return np.frombuffer(chunk, np.uint8) if isinstance(chunk, bytes) else chunk

    def interrupt(self) -> None:
        pass

    def close(self) -> None:
        pass


def _make(definition: Definition, cache: Cache, request: StreamRequest) -> Iterator[bytes | Bytes]:
    worker = CallingProcess(definition, cache, request)
    job, outline = worker.job(""), worker.outline
    offset = planner.first_offset(outline, request.epoch, request.offset) if request.epochs != 0 else 0
    yield opening_frame(outline, offset)

    steps = job.walk(request.epoch, offset, request.epochs)
    guard = preserved_globals if _runs_user_code(definition, job) else contextlib.nullcontext
    counts: Counter[str] = Counter()
    told = time.monotonic()
    while True:
        with _turn, guard():
            step = next(steps)
            made = None if isinstance(step, planner.End) else worker.make("", [step], 0)
        if isinstance(step, planner.End):
            yield step.frame()
            continue
        assert made
        if job.failure:
            raise job.failure
        counts.update(made.counts)
        if step.last or time.monotonic() - told > _BEAT_SECONDS:
            starved = sum(counts[name] for name in ("read", "decode", "transform"))
            yield frames.notice("beat", {"counts": {**counts, "starved": starved}})
            counts, told = Counter(), time.monotonic()
        yield worker.arena.slot(0, made.edges[1])[made.edges[0] : made.edges[1]]


def _runs_user_code(definition: Definition, job: Job) -> bool:
    """Say whether making a batch may seed the global generators, which takes long to hide."""
    options, pipeline = definition.options, job.pipeline
    return bool(
        definition.source.runs_user_code
        or job.schedule.spooled
        or any(each.transform.runs_user_code for each in pipeline.operations)
        or options.collate_fn
        or options.batch_transforms
        or options.pack
    )
