"""All open streams: admits them, and divides the memory for batches among them."""

import asyncio
import contextlib
import itertools
import logging
from collections import Counter, deque
from collections.abc import Callable, Iterator
from typing import Any

from dataservice.config.redaction import scrubbed
from dataservice.engine.pool import TICK, Pool
from dataservice.engine.recipe import Recipe, StreamRequest
from dataservice.engine.slots import Slots
from dataservice.engine.stream import Stream
from dataservice.engine.tasks import Task, Tasks
from dataservice_client.errors import Unavailable

log = logging.getLogger(__name__)

_NAMING = ("dataset", "index", "file", "detail")
_IDLE_JOBS, _IDLE_RECIPE_BYTES = 64, 1 << 20
_STALL_SECONDS, _SLOW_SECONDS = 2.0, 60.0


class _Link:
    """Tells a slow connection from one that has stopped, by whether the number of its unsent bytes changes."""

    def __init__(self, backlog: Callable[[], int]) -> None:
        self._backlog, self.unsent, self.still = backlog, 0, 0.0

    def tick(self) -> None:
        before, self.unsent = self.unsent, self._backlog()
        self.still = self.still + TICK if before == self.unsent else 0.0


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
        self._unsized: dict[Stream, None] = {}
        """Those that wait for a worker to find out how large their batches are."""
        self._links: dict[Stream, _Link] = {}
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
        idle = [key for key, each in self._jobs.items() if not each.streams]
        for number, key in enumerate(reversed(idle), 1):
            old = self._jobs[key].recipe
            if number >= _IDLE_JOBS or len(old.pickled) - len(old.dataset.source) > _IDLE_RECIPE_BYTES:
                del self._jobs[key]
        self._jobs[recipe.key] = tasks
        return tasks

    @contextlib.contextmanager
    def stream(
        self, request: StreamRequest, recipe: Recipe, pool: Pool, transport: str, backlog: Callable[[], int]
    ) -> Iterator[Stream]:
        tasks = self.job(recipe, pool)
        stream = Stream(next(self._numbers), request, tasks, self, transport)
        self.open[stream.number], self._links[stream] = stream, _Link(backlog)
        tasks.streams.add(stream.number)
        pool.in_use.add(recipe.key)
        about = {"stream": stream.number, "loader": request.loader, "rank": request.rank}
        log.info("a stream began", extra=about)
        try:
            yield stream
        finally:
            log.info("a stream ended", extra={**about, "batches": stream.batches})
            del self.open[stream.number], self._links[stream]
            self._waiting.pop(stream, None)
            self._unsized.pop(stream, None)
            tasks.leave(stream.number)
            if not tasks.streams:
                pool.in_use.discard(recipe.key)
            stream.close()
            self.totals.update(batches=stream.batches, samples=stream.samples, bytes=stream.bytes)
            self.totals["starved"] += stream.counts["starved"]
            self.freed()

    def _record(self, tasks: Tasks, task: Task) -> None:
        failed = [task.error.to_json()] if task.error else []
        if task.made:
            self.totals.update(task.made.counts)
            failed += task.made.skipped
        for failure in failed:
            if "index" in failure:
                self.totals["failed"] += 1
                self.failures.append(failure := scrubbed(failure))
                log.warning("a sample failed", extra={name: failure.get(name) for name in _NAMING})

    def allowance(self, stream: Stream, size: int) -> bool:
        """Every stream gets one task, in turn, and more only within an equal share of the budget."""
        if not stream.tasks.measured and self._guesses(stream.tasks) >= stream.tasks.pool.size:
            self._waiting.pop(stream, None)
            self._unsized[stream] = None
            return False
        # Part of the budget is shared out to none, so that a newcomer need not wait for another to be cut.
        tasks, share = stream.tasks, self.slots.budget * 7 // 8 // len(self.open)
        if 2 * size > share and tasks.pieces_per_task > 1:
            tasks.pieces_per_task = max(1, tasks.pieces_per_task * share // (2 * size))
            size = tasks.task_bytes
        if held := stream.held_bytes:
            return not self._waiting and held + size <= share and self.slots.fits(size)
        if self.slots.fits(size) and next(iter(self._waiting), stream) is stream:
            self._waiting.pop(stream, None)
            return True
        self._waiting[stream] = None
        self.freed()
        return False

    def _guesses(self, tasks: Tasks) -> int:
        """Count a dataset's tasks of unknown size. Each may turn out far larger than the memory set aside for it."""
        name, pool = tasks.recipe.dataset.name, tasks.pool
        lanes = [job.lane for job in self._jobs.values() if not job.measured and job.recipe.dataset.name == name]
        running = [call for member in pool.members for call in member.calls if call.lane in lanes]
        return sum(call.method == "make" for calls in (running, *(lane.waiting for lane in lanes)) for call in calls)

    def freed(self) -> None:
        if (self._waiting or self._unsized) and not self._waking:
            self._waking = True
            asyncio.get_running_loop().call_soon(self._wake)

    def _wake(self) -> None:
        full = set()
        for stream in list(self._unsized):
            if stream.tasks.measured or stream.tasks.recipe.dataset.name not in full:
                del self._unsized[stream]
                stream.fill()
                if stream in self._unsized:
                    full.add(stream.tasks.recipe.dataset.name)
        for tasks in self._jobs.values() if self._waiting else ():
            tasks.forget_recent()
        while (first := next(iter(self._waiting), None)) and self.slots.fits(first.tasks.task_bytes):
            first.fill()
            if next(iter(self._waiting), None) is first:  # It found its batch in a peer's task.
                del self._waiting[first]
        self._waking = False

    def tick(self) -> None:
        """Take memory back from consumers that have stopped reading, if others need it. They will ask again."""
        needed = sum(stream.tasks.task_bytes for stream in self._waiting)
        for link in self._links.values() if needed else ():
            link.tick()
        stalled = [stream for stream in self.open.values() if needed and self._is_stalled(stream)]
        for stream in sorted(stalled, key=lambda stream: stream.moved_at):
            if needed > 0:
                needed -= stream.held_bytes
                log.info("cutting a stalled stream to free its memory", extra={"stream": stream.number})
                self.totals["cut"] += 1
                stream.hang_up()
        self.freed()
        self.slots.tick()

    def _is_stalled(self, stream: Stream) -> bool:
        link = self._links[stream]
        moving = link.still < _STALL_SECONDS
        if link.unsent and not moving and stream.held_bytes:  # It may have stopped between two batches.
            return True
        # A slow link keeps its one batch: if it were cut each time before that had crossed, none ever would.
        slow = moving and stream.held_bytes < 1.5 * stream.tasks.task_bytes
        return stream.stalled_for > (_SLOW_SECONDS if slow else _STALL_SECONDS)
