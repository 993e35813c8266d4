"""A named pool of worker processes: shares them fairly, and replaces those that die or hang."""

import asyncio
import logging
import mmap
import os
import socket
import time
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from dataservice.engine.budget import private_bytes
from dataservice.engine.cache_file import CacheFile
from dataservice.engine.child import Child
from dataservice.engine.recipe import Recipe
from dataservice.engine.rows import NO_SAMPLE
from dataservice.engine.worker_process import WorkerProcess, message
from dataservice_client.arena import Arena
from dataservice_client.errors import DataServiceError, LimitExceeded, SampleError, Unavailable, WorkerError, from_json

log = logging.getLogger(__name__)

TICK = 0.25
OVERFLOW = "it used too much memory"
_IDLE_JOBS = 32
_STUCK_SECONDS, _STAND_IN_SECONDS = 2, 10
_TRIES_ON_A_SAMPLE, _TRIES = 3, 12


@dataclass(eq=False)
class Lane:
    """One job's calls, in order. The lane that has had the least of the workers' time goes next."""

    recipe: Recipe
    waiting: deque["Call"] = field(default_factory=deque)
    clock: float = 0.0
    cost: float = 0.01
    others_worked: float = 0.0
    progress: dict[str, Any] | None = None


@dataclass(eq=False)
class Call:
    """`done` is called exactly once, with the result or an error, when no worker is at work on it any more."""

    lane: Lane
    method: str
    args: tuple[Any, ...]
    done: Callable[["Call", Any], None]
    worker: "Member | None" = None
    """The worker that ran it; given beforehand, the one that should."""
    cancelled: bool = False
    queued: float = 0.0
    """The worker seconds that went to other loaders while it waited."""
    deaths: Counter[int] = field(default_factory=Counter)
    overflows: int = 0


class Member:
    """One worker, and the calls that it has been sent. One whose number is past the pool's size is a stand-in."""

    def __init__(self, pool: "Pool", number: int) -> None:
        self.number = number
        self.calls: deque[Call] = deque()
        self.known: dict[str, None] = {}
        self.retiring = False
        self.began = 0.0
        self.still = self.stopped = self.busy = 0.0
        self.programs: set[str] = set()
        self.inherited = private_bytes(os.getpid())
        self.warm = False
        self.settled: int | None = None
        """Its memory once it was `warm`: had made a batch since it last built a pipeline."""
        self.cell = memoryview(mmap.mmap(-1, 8)).cast("q")
        self.cell[0] = self.seen = NO_SAMPLE

        def main(sock: socket.socket) -> None:
            arena = Arena(pool.arena, writable=True)
            WorkerProcess(pool.cache, arena, number % pool.size, pool.size).serve(sock, self.cell)

        self.child = Child(main, lambda *said: pool.heard(self, *said), lambda cause: pool.ended(self, cause))

    @property
    def available(self) -> bool:
        return not self.retiring and not self.child.dying

    @property
    def stuck(self) -> bool:
        """Whether it has been long on one sample, or on anything but a batch."""
        return bool(self.calls) and (self.still if self.calls[0].method == "make" else self.busy) > _STUCK_SECONDS

    def retire(self, cause: str) -> None:
        if self.available:
            log.warning("replacing a worker after its task", extra={"pid": self.child.pid, "cause": cause})
            self.retiring = True


class Pool:
    def __init__(self, name: str, size: int, deadline: float, cache: CacheFile, arena: int) -> None:
        self.name, self.size, self.deadline, self.cache, self.arena = name, size, deadline, cache, arena
        self.members: list[Member] = []
        self.in_use: set[str] = set()
        """The keys of the jobs that have open streams."""
        self.restarts = 0
        self._stuck: dict[str, float] = {}
        """The datasets that lately had the whole pool stuck, and for how much longer stand-ins will avoid them."""
        self._stand_ins = 0
        self._active: list[Lane] = []
        self._clock = 0.0
        self._closed = False
        self._staff()

    def resize(self, size: int) -> None:
        self.size, self._stand_ins = size, 0
        for member in self.members:
            member.retiring |= member.number >= size
        self._staff()

    def renew(self) -> None:
        """Replace each worker once it is idle, with a fork of the server as it is now."""
        for member in self.members:
            member.retiring = True
        self._staff()

    def close(self) -> None:
        self._closed = True
        for member in list(self.members):
            member.child.kill()

    def _staff(self) -> None:
        for member in list(self.members):
            if member.retiring and not member.calls:
                member.child.kill()
        missing = set(range(self.size + self._stand_ins)) - {each.number for each in self.members if each.available}
        for number in sorted(missing)[:4] if not self._closed else ():
            try:
                self.members.insert(0, Member(self, number))  # First, so that a task to redo gets a fresh worker.
            except OSError as error:  # The next tick tries again.
                log.error("cannot start a worker", extra={"pool": self.name, "cause": str(error)})
                return
        if len(missing) > 4 and not self._closed:  # A fork takes milliseconds, and the loop has other work.
            asyncio.get_running_loop().call_later(0.001, self._staff)
        self._dispatch()

    def submit(self, call: Call) -> Call:
        lane = call.lane
        if call.worker and call.worker.available and call.worker in self.members:
            self._send(call.worker, call)
            return call
        self._enqueue(lane)
        lane.waiting.append(call)
        self._dispatch()
        return call

    def cancel(self, call: Call) -> None:
        call.cancelled = True
        if call in call.lane.waiting:
            call.lane.waiting.remove(call)
            if not call.lane.waiting:
                self._active.remove(call.lane)
            call.done(call, Unavailable("the stream was closed"))

    def _enqueue(self, lane: Lane) -> None:
        if not lane.waiting:
            lane.clock = max(lane.clock, self._clock)
            self._active.append(lane)

    def _dispatch(self) -> None:
        while self._active:
            lane = min(self._active, key=lambda lane: lane.clock)
            member = self._choose(lane)
            if member is None and self._stand_ins:
                others = (each for each in self._active if each.recipe.dataset.name not in self._stuck)
                lane = min(others, key=lambda lane: lane.clock, default=lane)
                member = self._choose(lane)
            if member is None:
                return
            call = lane.waiting.popleft()
            if not lane.waiting:
                self._active.remove(lane)
            call.queued, lane.others_worked = lane.others_worked, 0.0
            self._clock, lane.clock = lane.clock, lane.clock + lane.cost
            self._send(member, call)

    def _choose(self, lane: Lane) -> Member | None:
        """Prefer an idle worker. A second call hides the round trip, but only ever waits behind its own lane's."""
        second = None
        for member in self.members:
            if member.number >= self.size and lane.recipe.dataset.name in self._stuck:
                continue
            if member.available and not member.calls:
                return member
            if member.available and len(member.calls) == 1 and member.calls[0].lane is lane:
                second = member if second is None or member.began < second.began else second
        return second

    def _send(self, member: Member, call: Call) -> None:
        recipe, lesson = call.lane.recipe, None
        if recipe.key not in member.known:
            forget = [key for key in member.known if key not in self.in_use][:-_IDLE_JOBS]
            for key in forget:
                del member.known[key]
            lesson = recipe.pickled, forget
            if recipe.program not in member.programs:
                member.programs.add(recipe.program)
                member.warm, member.settled = False, None
        member.known[recipe.key] = member.known.pop(recipe.key, None)
        if not member.calls:
            member.began, member.still = time.monotonic(), 0.0
        call.worker = member
        member.calls.append(call)
        keywords = {"careful": True} if call.deaths and call.method == "make" else {}
        member.child.send(message(call.method, recipe.key, lesson, call.args, keywords))

    def heard(self, member: Member, kind: str, value: Any) -> None:
        member.still = 0.0
        if kind == "progress":
            if member.calls:
                member.calls[0].lane.progress = value if value["what"] else None
            return
        call, now = member.calls.popleft(), time.monotonic()
        lane, spent, member.began = call.lane, now - member.began, now
        lane.progress, member.busy = None, 0.0
        if call.method == "make":
            member.warm = True
            lane.clock += spent - lane.cost
            lane.cost += (spent - lane.cost) / 4
        for other in self._active:
            if other.recipe.spec != lane.recipe.spec or other.recipe.dataset.name != lane.recipe.dataset.name:
                other.others_worked += spent
        if member.retiring:
            self._staff()
        self._dispatch()
        call.done(call, value if kind == "done" else from_json(value))

    def ended(self, member: Member, cause: str) -> None:
        self.members.remove(member)
        calls = list(member.calls)
        if not self._closed and (calls or not member.retiring):
            self.restarts += 1
            log.warning("replacing a worker", extra={"pool": self.name, "pid": member.child.pid, "cause": cause})
        failure: DataServiceError | None = None
        if calls:
            calls[0].deaths[member.cell[0]] += 1
            calls[0].overflows += cause.startswith(OVERFLOW)
            calls[0].lane.progress = None
            failure = _give_up(calls[0], member.cell[0], cause)
        for call in reversed(calls):
            if call.cancelled or self._closed:
                call.done(call, Unavailable("the stream was closed"))
            elif failure and call is calls[0]:
                call.done(call, failure)
            else:
                self._enqueue(call.lane)
                call.lane.waiting.appendleft(call)
        if calls or member.retiring:
            self._staff()
        else:  # Not at once, or a worker that cannot even start would have the server do nothing but fork.
            asyncio.get_running_loop().call_later(0.02, self._staff)

    def tick(self) -> None:
        """Look for workers that hang. Ticks are counted, not clock time, so suspending the server kills none."""
        for member in list(self.members):
            if member.child.dying:
                continue
            state, index = member.child.poll(), member.cell[0]
            member.stopped = member.stopped + TICK if state == "stopped" else 0.0
            member.still = member.still + TICK if member.calls and index == member.seen else 0.0
            member.seen, member.busy = index, member.busy + TICK if member.calls else 0.0
            if state == "ended":
                member.child.kill()
            elif member.stopped > 1:
                member.child.kill("it was stopped")
            elif member.calls and member.still > self._allowance(member.calls[0], index):
                member.child.kill(f"it made no progress for {self.deadline:g} s, the pool's deadline")
        self._relieve()
        self._staff()

    def _relieve(self) -> None:
        """While some datasets have every worker stuck, as on a dead mount, stand-ins serve the other datasets."""
        self._stuck = {name: left - TICK for name, left in self._stuck.items() if left > TICK}
        regular = [member for member in self.members if member.available and member.number < self.size]
        if self._stand_ins or (regular and all(member.stuck for member in regular)):
            self._stuck |= {each.calls[0].lane.recipe.dataset.name: _STAND_IN_SECONDS for each in regular if each.stuck}
        if self._stuck and any(lane.recipe.dataset.name not in self._stuck for lane in self._active):
            self._stand_ins = self.size
        elif not self._stuck and self._stand_ins:
            self.resize(self.size)

    def _allowance(self, call: Call, index: int) -> float:
        if call.method == "open" and not call.cancelled:
            return float("inf")  # It may be waiting for another worker's index.
        # Between samples it may be constructing a user's dataset, which took this long before.
        return self.deadline + (3 * call.lane.recipe.dataset.seconds if index == NO_SAMPLE else 0)


def _give_up(call: Call, index: int, cause: str) -> DataServiceError | None:
    name, tries = call.lane.recipe.dataset.name, call.deaths[index]
    if index != NO_SAMPLE and tries >= _TRIES_ON_A_SAMPLE:
        message = f"sample {index} of {name!r} cost {tries} workers in a row; the last one: {cause}"
        return SampleError(message, dataset=name, index=index, cause="WorkerError")
    if call.overflows >= _TRIES_ON_A_SAMPLE:
        return LimitExceeded(f"a task on {name!r} needs more memory than the server has; {cause}", dataset=name)
    if call.deaths.total() >= _TRIES or (tries >= _TRIES_ON_A_SAMPLE and "deadline" in cause):
        message = f"a task on {name!r} cost {call.deaths.total()} workers in a row; the last one: {cause}"
        return WorkerError(message, dataset=name)
    return None
