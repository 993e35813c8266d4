"""All open streams: admits them, and divides the memory for batches among them."""

import asyncio
import contextlib
import itertools
import logging
from collections import Counter, deque
from collections.abc import Iterator
from typing import Any

from dataservice.engine.pool import Pool
from dataservice.engine.recipe import Recipe, StreamRequest
from dataservice.engine.slots import Slots
from dataservice.engine.stream import Stream
from dataservice.engine.tasks import Task, Tasks
from dataservice_client.errors import Unavailable

log = logging.getLogger(__name__)

_IDLE_JOBS = 64
_STALL_SECONDS = 2.0


class Streams:
    def __init__(self, slots: Slots, limit: int) -> None:
        self.slots, self.limit = slots, limit
        self.open: dict[int, Stream] = {}
        self.totals: Counter[str] = Counter()
        self.failures: deque[dict[str, Any]] = deque(maxlen=100)
        """The latest samples that failed."""
        self._numbers = itertools.count(1)
        self._jobs: dict[str, Tasks] = {}
        self._waiting: dict[Stream, None] = {}
        self._admitted = 0
        self._waking = False

    @contextlib.contextmanager
    def admission(self) -> Iterator[None]:
        if self._admitted >= self.limit:
            raise Unavailable(f"the server is at its limit of {self.limit} streams", retry_after=1)
        self._admitted += 1
        try:
            yield
        finally:
            self._admitted -= 1

    def job(self, recipe: Recipe, pool: Pool) -> Tasks:
        tasks = self._jobs.pop(recipe.key, None) or Tasks(recipe, pool, self.slots, self._record)
        tasks.freed = self.freed
        self._jobs[recipe.key] = tasks
        if len(self._jobs) > _IDLE_JOBS + len(self.open):
            del self._jobs[next(key for key, each in self._jobs.items() if not each.streams)]
        return tasks

    @contextlib.contextmanager
    def stream(self, request: StreamRequest, recipe: Recipe, pool: Pool, transport: str) -> Iterator[Stream]:
        tasks = self.job(recipe, pool)
        stream = Stream(next(self._numbers), request, tasks, self, transport)
        self.open[stream.number] = stream
        tasks.streams.add(stream.number)
        pool.in_use.add(recipe.key)
        try:
            yield stream
        finally:
            del self.open[stream.number]
            self._waiting.pop(stream, None)
            tasks.leave(stream.number)
            if not tasks.streams:
                pool.in_use.discard(recipe.key)
            stream.close()
            self.totals.update(batches=stream.batches, samples=stream.samples, bytes=stream.bytes)
            self.freed()

    def _record(self, tasks: Tasks, task: Task) -> None:
        failed = [task.error.to_json()] if task.error else []
        if task.made:
            self.totals.update(task.made.counts)
            failed += task.made.skipped
        for failure in failed:
            if "index" in failure:
                self.totals["failed"] += 1
                self.failures.append(failure)

    def allowance(self, stream: Stream, size: int) -> bool:
        """Every stream gets one task, in turn, and more only within an equal share of the budget."""
        if held := stream.held_bytes:
            return not self._waiting and held + size <= self.slots.budget // len(self.open) and self.slots.fits(size)
        if self.slots.fits(size) and next(iter(self._waiting), stream) is stream:
            self._waiting.pop(stream, None)
            return True
        self._waiting[stream] = None
        self.freed()
        return False

    def freed(self) -> None:
        if self._waiting and not self._waking:
            self._waking = True
            asyncio.get_running_loop().call_soon(self._wake)

    def _wake(self) -> None:
        for tasks in self._jobs.values():
            tasks.forget_recent()
        while (first := next(iter(self._waiting), None)) and self.slots.fits(first.tasks.task_bytes):
            first.fill()
            if next(iter(self._waiting), None) is first:  # It found its batch in a peer's task.
                del self._waiting[first]
        self._waking = False

    def tick(self) -> None:
        """Take memory back from consumers that have stopped reading, if others need it. They will ask again."""
        needed = sum(stream.tasks.task_bytes for stream in self._waiting)
        stalled = [stream for stream in self.open.values() if needed and stream.stalled_for > _STALL_SECONDS]
        for stream in sorted(stalled, key=lambda stream: stream.moved_at):
            if needed > 0:
                needed -= stream.held_bytes
                log.info("cutting a stalled stream to free its memory", extra={"stream": stream.number})
                self.totals["cut"] += 1
                stream.hang_up()
        self.freed()
        self.slots.tick()
