"""The tasks of one job, which its streams share: peers that ask for the same batch have it made once."""

import asyncio
import time
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from dataservice.engine.pool import Call, Lane, Pool
from dataservice.engine.recipe import Made, Outline, Piece, Recipe
from dataservice.engine.slots import Slot, Slots
from dataservice_client.errors import DataServiceError, from_json

_TASK_SECONDS, _TASK_BYTES, _TASK_PIECES = 0.004, 4 << 20, 64
_UNKNOWN_BYTES = 64 << 20
_SLOT_OVERHEAD = 64 << 10


@dataclass(eq=False, slots=True)
class Task:
    pieces: list[Piece]
    slot: Slot
    call: Call | None = None
    """None once no worker is at work on it."""
    made: Made | None = None
    error: DataServiceError | None = None
    users: int = 0
    listeners: list[Callable[[], None]] = field(default_factory=list)


async def ask(pool: Pool, lane: Lane, method: str, *args: Any) -> Any:
    """Have a worker run one of `Worker`'s methods on the lane's job."""
    reply: asyncio.Future[Any] = asyncio.get_running_loop().create_future()
    call = pool.submit(Call(lane, method, args, lambda _, value: None if reply.done() else reply.set_result(value)))
    try:
        value = await reply
    except asyncio.CancelledError:
        pool.cancel(call)
        raise
    if isinstance(value, DataServiceError):
        raise value
    return value


class Tasks:
    def __init__(self, recipe: Recipe, pool: Pool, slots: Slots, on_result: Callable[["Tasks", Task], None]) -> None:
        self.recipe, self.pool, self._slots, self._on_result = recipe, pool, slots, on_result
        self.lane = Lane(recipe)
        self.streams: set[int] = set()
        self.freed: Callable[[], None] = lambda: None
        self._opening: asyncio.Task[Outline] | None = None
        self._by_piece: dict[tuple[int, int], tuple[Task, int]] = {}
        self._recent: deque[Task] = deque()
        self._born = time.monotonic()
        self._piece_bytes = 0
        self.pieces_per_task = 1

    def open(self) -> "asyncio.Task[Outline]":
        opening = self._opening
        if opening is None or (opening.done() and (opening.cancelled() or opening.exception())):
            self._opening = opening = asyncio.create_task(ask(self.pool, self.lane, "open"))
            opening.add_done_callback(lambda done: done.cancelled() or done.exception())
        return opening

    def leave(self, stream: int) -> None:
        self.streams.discard(stream)
        if not self.streams:
            self.forget_recent()
            if self._opening and not self._opening.done():
                self._opening.cancel()
                self._opening = None

    @property
    def task_bytes(self) -> int:
        if not self._piece_bytes:
            return min(_UNKNOWN_BYTES, self._slots.budget // 4)
        return self._piece_bytes * self.pieces_per_task + _SLOT_OVERHEAD

    @property
    def measured(self) -> bool:
        return self._piece_bytes > 0

    def find(self, piece: Piece) -> tuple[Task, int] | None:
        """Return the task that already has this piece, and the piece's number in it."""
        return self._by_piece.get(piece[:2])

    def submit(self, pieces: list[Piece]) -> Task:
        task, guessed = Task(pieces, self._slots.take(self.task_bytes)), not self.measured
        self._by_piece.update({piece[:2]: (task, number) for number, piece in enumerate(pieces)})
        task.call = Call(self.lane, "make", (pieces, task.slot.number), lambda *done: self._done(task, guessed, *done))
        self.pool.submit(task.call)
        return task

    def assist(self, piece: Piece) -> None:
        """Have idle workers decode parts of a stream's first batch, for which its trainer is waiting."""
        idle = [member for member in self.pool.members if member.available and not member.calls]
        idle = idle[: min(7, (piece.stop - piece.start) // 8)]
        for part, member in enumerate(idle, start=1):
            # Its errors are left to the batch's own task.
            self.pool.submit(Call(self.lane, "assist", (piece, part, len(idle) + 1), lambda *_: None, member))

    def _done(self, task: Task, guessed: bool, call: Call, result: Made | DataServiceError) -> None:
        task.call = None
        if isinstance(result, DataServiceError):
            task.error = result
        else:
            task.made, task.error = result, from_json(result.error) if result.error else None
            result.counts["queue"] = call.queued
            self._slots.filled(task.slot, result.edges[-1], guessed=guessed)
            self._learn(result)
        if task.error:  # A later stream must try for itself.
            self._unlist(task)
        if not call.cancelled:
            self._on_result(self, task)
        if not task.users:
            self._slots.release(task.slot)
        for listener in task.listeners:
            listener()
        task.listeners.clear()
        self.freed()

    def _learn(self, made: Made) -> None:
        """Size later tasks: several cheap batches share one round trip."""
        if count := len(made.samples):
            self._born = self._born if self.measured else time.monotonic()
            size = (made.edges[-1] - made.edges[0]) // count
            self._piece_bytes = max(size, self._piece_bytes * 7 // 8)
            counts = Counter(made.counts)
            seconds = (counts["read"] + counts["decode"] + counts["transform"]) / count
            best = min(_TASK_SECONDS / max(seconds, 1e-9), _TASK_BYTES / self._piece_bytes, _TASK_PIECES)
            self.pieces_per_task = max(1, min(int(best), 4 * self.pieces_per_task))

    def release(self, task: Task, *, delivered: bool) -> None:
        """A stream has done with a task. It is kept a while for peers that lag, or may be about to join."""
        room = 128 << 20 if len(self.streams) > 1 else 8 << 20 if time.monotonic() - self._born < 2 else 0
        if delivered and task.users == 1 and self.streams and task.slot.size <= room and task not in self._recent:
            self._recent.append(task)
        else:
            self._drop(task)
        while self._recent and (len(self._recent) > 32 or sum(each.slot.size for each in self._recent) > room):
            self._drop(self._recent.popleft())

    def forget_recent(self) -> None:
        while self._recent:
            self._drop(self._recent.popleft())

    def _drop(self, task: Task) -> None:
        task.users -= 1
        if task.users:
            return
        self._unlist(task)
        if task.call:
            self.pool.cancel(task.call)  # Its slot is released when the worker has let go of it.
        else:
            self._slots.release(task.slot)

    def _unlist(self, task: Task) -> None:
        for piece in task.pieces:
            if self._by_piece.get(piece[:2], (None,))[0] is task:
                del self._by_piece[piece[:2]]
