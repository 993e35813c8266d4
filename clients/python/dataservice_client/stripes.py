"""Reads a stream from a fixed set of replicas with fixed weights, and puts its frames in order."""

import functools
import time
from typing import Any

from .balance import Tally
from .buffers import Buffers
from .errors import Unavailable
from .frames import Frame
from .lanes import Inbox, Lane
from .merging import merge
from .roster import HEARTBEAT, OUTAGES, Replica, Roster
from .striping import step_owner
from .transports import connect
from .transports.base import Connection


class Failure(Exception):
    """The next frame cannot be had from `replica`. `opened` says whether it had accepted the request."""

    def __init__(self, replica: Replica, error: Exception, *, opened: bool) -> None:
        self.replica, self.error, self.opened = replica, error, opened


class Laggard(Unavailable):
    """A replica is alive, but keeps the others waiting."""


class Stripes(Connection):
    """`request` is the stream's own: its cursor is always that of the next frame to give."""

    def __init__(
        self,
        roster: Roster,
        members: dict[str, Replica],
        share: tuple[str, dict[str, float]],
        transport: str,
        request: dict[str, Any],
        buffers: Buffers,
    ) -> None:
        self._roster, self._members, self._wanted, self._request = roster, members, transport, request
        self.by, self._weights = share
        # Whole steps are read straight into the memory that the user gets.
        self._inbox = Inbox(buffers if self.by == "steps" else Buffers(keep=8 * len(members)))
        self._lanes = {name: self._lane(name) for name in members}
        self._facts: dict[str, Any] | None = None
        self._closed = False
        self._waiting = 0.0
        self.patience = float("inf")
        """How long one replica may keep the others waiting."""
        self.last_wait = self._waited = 0.0
        self.measured_from = time.monotonic()

    def _lane(self, name: str) -> Lane:
        replica, share = self._members[name], {"by": self.by, "weights": self._weights, "replica": name}
        heartbeat = min(HEARTBEAT, self._request["heartbeat"])
        request = self._roster.request_for(replica, self._request, share=share, heartbeat=heartbeat)
        dial = functools.partial(connect, replica.endpoint, self._wanted, request)
        return Lane(dial, functools.partial(self._roster.admit, replica), self._inbox)

    def read_frame(self, buffers: Buffers) -> Frame:
        """Return the next frame, or a beat if it does not come soon."""
        inbox = self._inbox
        with inbox.lock:
            if self._facts is None:
                return self._open()
            due = list(self._lanes)
            if self.by == "steps":
                due = [step_owner(-(-self._request["offset"] // self._facts["global_batch"]), self._weights)]
            if not inbox.counts and self._missing(due):
                began = time.monotonic()
                inbox.arrived.wait_for(lambda: not self._missing(due), HEARTBEAT)
                self._waiting += time.monotonic() - began
            if missing := self._missing(due):
                self._check_laggard(missing)
            if missing or inbox.counts:  # Counts go first, so that an epoch's are in by its last batch.
                return inbox.beat()
            parts = [self._lanes[name].take() for name in due]
        self.last_wait, self._waited, self._waiting = self._waiting, self._waited + self._waiting, 0.0
        return merge(parts, buffers.array) if self.by == "rows" and parts[0].kind == "batch" else parts[0]

    def _open(self) -> Frame:
        lanes = self._lanes.values()
        self._inbox.arrived.wait_for(lambda: any(lane.opening or lane.error for lane in lanes), HEARTBEAT)
        for lane in lanes:
            if lane.opening and lane.connection:
                self._facts, self.transport = lane.opening.info, lane.connection.transport
                return lane.opening
        self._missing(list(self._lanes))
        return self._inbox.beat()

    def _missing(self, due: list[str]) -> list[str]:
        """Return those of `due` whose next frame has not come. Raises for one whose frame never will."""
        if self._closed:
            raise ConnectionError("the stream was closed")
        missing = []
        for name in due:
            lane = self._lanes[name]
            while lane.frames and lane.frames[0].info["epoch"] < self._request["epoch"]:
                lane.take()  # Every replica ends every epoch, and one `end` is enough.
            if lane.frames:
                continue
            missing.append(name)
            if lane.error is None:
                continue
            if not lane.delivered or not isinstance(lane.error, OUTAGES) or isinstance(lane.error, TimeoutError):
                raise Failure(self._members[name], lane.error, opened=lane.opening is not None)
            # A cut need not be a death: a server takes its memory back from a paused trainer that way.
            self._lanes[name] = self._lane(name)
        return missing

    def _check_laggard(self, missing: list[str]) -> None:
        ready = sum(bool(lane.frames) for lane in self._lanes.values())
        if self._waiting > self.patience and 2 * ready >= len(self._lanes):
            error = Laggard(f"it kept the other replicas waiting for {self._waiting:.1f} s")
            raise Failure(self._members[missing[0]], error, opened=True)

    def silent(self) -> dict[Replica, Exception]:
        """Return the replicas that have timed out. Those of one machine go together, and must cost only one wait."""
        errors = {self._members[name]: lane.error for name, lane in self._lanes.items()}
        return {replica: error for replica, error in errors.items() if isinstance(error, TimeoutError)}

    def measure(self) -> tuple[dict[str, Tally], float, float]:
        """Return, since the last call: each replica's tally, the seconds passed, and those spent waiting."""
        now = time.monotonic()
        with self._inbox.lock:
            tallies = {name: lane.tally for name, lane in self._lanes.items()}
            for lane in self._lanes.values():
                if lane.tally.speed(network=False):  # One that has too little to show keeps counting.
                    lane.tally = Tally()
        result = tallies, now - self.measured_from, self._waited
        self.measured_from, self._waited = now, 0.0
        return result

    def report(self, stream: str, seconds: dict[str, float]) -> None:
        for lane in self._lanes.values():
            lane.report(seconds)

    def interrupt(self) -> None:
        with self._inbox.lock:
            self._closed = True
            for lane in self._lanes.values():
                lane.close()
            self._inbox.arrived.notify()

    def close(self) -> None:
        self.interrupt()
