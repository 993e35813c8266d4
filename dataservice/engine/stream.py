"""One consumer's stream: keeps a window of tasks ahead of it, and gives their frames in order."""

import asyncio
import time
from collections import Counter, deque
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from typing import Any, Protocol

from dataservice.engine.planner import End, Plan, Pull
from dataservice.engine.pool import Call, Member
from dataservice.engine.recipe import Outline, Piece, StreamRequest
from dataservice.engine.tasks import Task, Tasks
from dataservice_client import frames
from dataservice_client.errors import DataServiceError, Unavailable


class Room(Protocol):
    def allowance(self, stream: "Stream", size: int) -> bool:
        """Say whether a stream may start another task of `size` bytes. If not, it is filled again when it may."""

    def freed(self) -> None: ...


@dataclass(eq=False, slots=True)
class Lease:
    """Frames `first` to `stop` of a task. They stay in their slot until the stream's `release`."""

    task: Task
    first: int
    stop: int
    lent: bool = False
    """Whether something that outlives the stream reads the slot, and will release the lease itself."""

    @property
    def extent(self) -> tuple[int, int]:
        """Where in the slot the frames start and end."""
        edges = self.task.made.edges if self.task.made else [0]
        return edges[min(self.first, len(edges) - 1)], edges[min(self.stop, len(edges) - 1)]


class Stream:
    def __init__(self, number: int, request: StreamRequest, tasks: Tasks, room: Room, transport: str) -> None:
        self.number, self.request, self.tasks, self._room, self.transport = number, request, tasks, room, transport
        self.began = self.moved_at = time.monotonic()
        self.epoch, self.offset, self.batches, self.samples, self.bytes = request.epoch, request.offset, 0, 0, 0
        self.counts: Counter[str] = Counter()
        self.reported: dict[str, float] | None = None
        """The client's own account of its time."""
        self.hang_up: Callable[[], None] = lambda: None
        """Set by the transport: cuts the connection, however much is unsent."""
        self.closed = False
        self.outline: Outline | None = None
        self._plan: Plan | None = None
        self._next: Piece | End | Pull | None = None
        self._pulling: Call | None = None
        self._reader: Member | None = None
        self._window: deque[Lease | bytes | DataServiceError] = deque()
        self._held: set[Lease] = set()
        self._sent = 0
        self._changed = asyncio.Event()
        self._told: Counter[str] = Counter()
        self._beat_at = 0.0

    @property
    def stalled_for(self) -> float:
        """How long the consumer has left its frames untouched."""
        return time.monotonic() - self.moved_at if self._sent else 0.0

    @property
    def step(self) -> int:
        """How far it is from the start of epoch 0, if every epoch has the same number of steps."""
        outline = self.outline
        return self.epoch * (outline.facts["steps"] or 0) + outline.dealing.step_at(self.offset) if outline else 0

    @property
    def held_bytes(self) -> int:
        return sum(lease.task.slot.size for lease in self._held)

    def start(self, plan: Plan, opening: bytes) -> None:
        self._window.append(opening)
        self._plan = plan
        self._advance()
        self.fill()

    def _advance(self, reply: Any = None) -> None:
        try:
            self._next = self._plan.send(reply) if self._plan else None
        except StopIteration:
            self._plan = self._next = None
        except DataServiceError as error:
            self._fail(error)

    def _fail(self, error: DataServiceError) -> None:
        self._plan = self._next = None
        self._window.append(error)

    def fill(self) -> None:
        """Start as many tasks as the window and the memory budget allow."""
        tasks = self.tasks
        most = 2 * tasks.pool.size + 2 if tasks.measured else tasks.pool.size
        while self._next is not None and not self._pulling and not self.closed and len(self._window) < 2 * most + 2:
            step = self._next
            if isinstance(step, End):
                self._window.append(step.frame())
                self._advance()
            elif isinstance(step, Pull):
                arguments = (self.number, list(tasks.streams), *step)
                self._pulling = Call(tasks.lane, "pull", arguments, self._pulled, self._reader)
                tasks.pool.submit(self._pulling)
            elif len(self._held) >= most:
                break
            elif found := tasks.find(step):
                task, first = found
                self._lease(task, first, first + len(self._take(len(task.pieces) - first)))
            elif self._room.allowance(self, tasks.task_bytes):
                pieces = self._take(tasks.pieces_per_task)
                self._lease(tasks.submit(pieces), 0, len(pieces))
                if len(self._held) == 1 and not self.batches and self.outline and self.outline.divisible:
                    tasks.assist(pieces[0])
            else:
                break
        self._changed.set()

    def _take(self, most: int) -> list[Piece]:
        pieces: list[Piece] = []
        while isinstance(self._next, Piece) and len(pieces) < most:
            pieces.append(self._next)
            self._advance()
        return pieces

    def _lease(self, task: Task, first: int, stop: int) -> None:
        lease = Lease(task, first, stop)
        task.users += 1
        if task.call:
            task.listeners.append(self.fill)
        self._held.add(lease)
        # Planning further may just have failed, and its error belongs after these frames.
        failed = bool(self._window) and isinstance(self._window[-1], DataServiceError)
        self._window.insert(len(self._window) - failed, lease)

    def _pulled(self, call: Call, reply: Any) -> None:
        self._pulling, self._reader = None, call.worker
        if self.closed:
            return
        if isinstance(reply, DataServiceError):
            self._fail(reply)
        else:
            self._advance(reply)
        self.fill()

    def release(self, lease: Lease) -> None:
        if lease in self._held:
            self._held.remove(lease)
            self._sent -= 1
            self.moved_at = time.monotonic()
            self.tasks.release(lease.task, delivered=True)
            self._room.freed()
            self.fill()

    def stop(self) -> None:
        """Send nothing more, but for an error that has the client ask again."""
        self.closed = True
        self._changed.set()

    def close(self) -> None:
        self.stop()
        if self._pulling:
            self.tasks.pool.cancel(self._pulling)
        self._window.clear()
        for lease in [lease for lease in self._held if not lease.lent]:
            self._held.remove(lease)
            self.tasks.release(lease.task, delivered=False)

    def beat(self) -> bytes:
        """Return a frame that says that the server is alive, and where its time has gone since the last."""
        counts = {name: value - self._told[name] for name, value in self.counts.items()}
        self._told, self._beat_at = self.counts.copy(), time.monotonic()
        about = {"stream": self.number, "samples": self.samples, "workers": self.tasks.pool.size}
        return frames.notice("beat", {**about, "counts": counts, "progress": self.tasks.lane.progress})

    async def chunks(self) -> AsyncIterator[bytes | Lease]:
        """Yield the stream, and raise its error in its turn."""
        heartbeat, loop = self.request.heartbeat, asyncio.get_running_loop()
        while self._window or self._plan or self.closed:
            if self.closed:
                raise Unavailable("the server ended the stream; ask again")
            item = self._window[0] if self._window else None
            if item is None or (isinstance(item, Lease) and item.task.call):
                began = time.monotonic()
                self._changed.clear()
                alarm = loop.call_later(heartbeat, self._changed.set) if heartbeat else None
                await self._changed.wait()
                if alarm:
                    alarm.cancel()
                if item is not None or not self._sent:
                    self.counts["starved"] += time.monotonic() - began  # type: ignore[assignment]
                if heartbeat and time.monotonic() - self._beat_at >= 0.9 * heartbeat:
                    yield self.beat()
                continue
            if isinstance(item, DataServiceError):
                raise item
            if isinstance(item, Lease):
                if self._account(item) and heartbeat:
                    yield self.beat()
                if self.closed:
                    continue
                self._sent += 1
            self._window.popleft()
            error = item.task.error if isinstance(item, Lease) and item.stop > _made(item.task) else None
            if not isinstance(item, Lease) or item.first < _made(item.task):
                yield item
            else:
                self.release(item)
            if error:
                raise error
            self.fill()

    def _account(self, lease: Lease) -> bool:
        """Count a lease as sent, and say whether the client is due an account."""
        made, last = lease.task.made, lease.task.pieces[lease.stop - 1]
        if made is None:
            return False
        start, end = lease.extent
        self.counts.update(made.counts)
        self.epoch, self.offset, self.bytes = last.epoch, last.end, self.bytes + end - start
        self.batches += len(made.samples[lease.first : lease.stop])
        self.samples += sum(made.samples[lease.first : lease.stop])
        now = time.monotonic()
        self.moved_at = self.moved_at if self._sent else now
        return last.last or now - self._beat_at >= min(self.request.heartbeat or 0, (now - self.began) / 8)


def _made(task: Task) -> int:
    return len(task.made.samples) if task.made else 0
