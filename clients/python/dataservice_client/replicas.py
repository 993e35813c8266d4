"""Opens a stream on the servers that a client was given, and keeps it on those that are best able to serve it.

Replicas hold no state, so a death, a return, a newcomer and a change of speed all have one answer: ask again, from
the next undelivered batch, with other weights.
"""

import contextlib
import logging
import time
from typing import Any

from .addresses import Addresses
from .balance import Balance
from .buffers import Buffers
from .endpoint import Endpoint
from .errors import ProtocolError, StorageError, WorkerError, from_json
from .frames import Frame
from .merging import Unmergeable
from .roster import OUTAGES, Replica, Roster
from .stripes import Failure, Laggard, Stripes
from .transports import connect
from .transports.base import Connection

log = logging.getLogger(__name__)

_PATIENCE = 2.0
_JOIN_SECONDS = 1.0  # Replicas that start together are taken in together.
_ITS_OWN_FAULT = (StorageError, WorkerError, ProtocolError)


class Servers:
    def __init__(self, endpoints: list[Endpoint], transport: str) -> None:
        self._addresses, self._transport = Addresses(endpoints), transport

    def __str__(self) -> str:
        return ", ".join(map(str, self._addresses.given))

    def __call__(self, request: dict[str, Any]) -> Connection:
        """`request` is the stream's own. Its cursor moves as frames are taken, and it keeps the roster."""
        if "roster" not in request:
            request["roster"] = Roster(self._addresses, request)
        return Spread(request["roster"], self._transport, request)


class Spread(Connection):
    """The frames that one server would give. It fails only when no replica is left."""

    def __init__(self, roster: Roster, transport: str, request: dict[str, Any]) -> None:
        self._roster, self._wanted, self._request = roster, transport, request
        self._balance = Balance()
        self._route: Connection | None = None
        self._members: dict[str, Replica] = {}
        self._generation, self._routed_at = -1, 0.0
        self._gathering = self._interrupted = self._whole_steps = False
        self._announce = True
        """Whether to pass on the next `open` frame, which counts as a reconnection if it is not the first."""
        self._blamed_at: tuple[int, int] | None = None
        self._patience = _PATIENCE
        self.transport = "http"
        roster.active = True

    def read_frame(self, buffers: Buffers) -> Frame:
        while not self._interrupted:
            try:
                if frame := self._next(buffers):
                    return frame
            except Unmergeable:
                self._whole_steps = True
                self._leave()
            except Failure as failure:
                if not self._recover(failure):
                    raise failure.error from failure.error.__cause__
        raise ConnectionError("the stream was closed")

    def _next(self, buffers: Buffers) -> Frame | None:
        roster = self._roster
        if self._route is None:
            return self._begin(buffers)
        if isinstance(self._route, Stripes):
            self._route.patience = self._patience
        if self._is_outdated():
            self._leave()
            return None
        frame = self._route.read_frame(buffers) if isinstance(self._route, Stripes) else self._read_alone(buffers)
        if frame is None:
            return None
        if frame.kind == "open":
            self.transport, announce, self._announce = self._route.transport, self._announce, False
            return frame if announce else None
        if frame.kind == "batch" and isinstance(self._route, Stripes):
            self._patience = max(_PATIENCE, 0.99 * self._patience, 4 * self._route.last_wait)
        if not self._announce:
            roster.tick()
        return frame

    def _begin(self, buffers: Buffers) -> Frame | None:
        """Choose a route, or pass on a beat of the replicas that are still opening."""
        roster, request = self._roster, self._request
        lone = None
        if not self._gathering and not (self._members and roster.members()):
            lone = roster.call()
            self._gathering = lone is None
        if self._gathering and not roster.gathered():
            return roster.beat()
        self._gathering, self._generation, self._routed_at = False, roster.generation, time.monotonic()
        self._members = members = {"": lone} if lone else roster.members()
        first = next(iter(members.values()), None)
        if first is None:
            return None
        if len(members) == 1 or request["epochs"] == 0:
            try:
                self._route = connect(first.endpoint, self._wanted, roster.request_for(first, request))
            except Exception as error:
                raise Failure(first, error, opened=False) from None
        else:
            by = "steps" if self._whole_steps else (first.facts or {}).get("share_by", "steps")
            weights = self._balance.weights(members)
            log.info("sharing by %s among %s", by, {str(members[name].endpoint): weights[name] for name in members})
            self._route = Stripes(roster, members, (by, weights), self._wanted, request, buffers)
        return None

    def _read_alone(self, buffers: Buffers) -> Frame | None:
        """Read from one server, with no thread or copy between it and the caller."""
        assert self._route
        replica = next(iter(self._members.values()))
        try:
            frame = self._route.read_frame(buffers)
            if frame.kind == "error":
                raise from_json(frame.info)
            news = frame.kind == "open" and self._roster.admit(replica, frame.info, alone=True)
        except Exception as error:
            raise Failure(replica, error, opened=not self._announce) from None
        if news and self._request["epochs"] != 0 and self._roster.call() is None:
            self._gathering = True
            self._leave()
            return None
        return frame

    def _is_outdated(self) -> bool:
        roster, route = self._roster, self._route
        if self._announce:
            return False
        if roster.generation != self._generation and time.monotonic() - self._routed_at > _JOIN_SECONDS:
            self._generation, members = roster.generation, roster.members()
            if members.keys() != self._members.keys() and max(len(members), len(self._members)) > 1:
                return True
        if isinstance(route, Stripes) and time.monotonic() - route.measured_from > self._balance.window:
            return self._balance.judge(*route.measure(), route.by)
        return False

    def _recover(self, failure: Failure) -> bool:
        """Prepare to ask again, or say that the error is the caller's to see."""
        route, error, roster = self._route, failure.error, self._roster
        self._leave()
        if self._interrupted or (failure.opened and self._request["epochs"] == 0):  # That stream is over.
            return False
        if not isinstance(error, OUTAGES):
            if failure.opened and not isinstance(error, _ITS_OWN_FAULT):
                # A part of a batch may fail on another sample, or in other words, than the whole would.
                self._whole_steps = True
                return isinstance(route, Stripes) and route.by == "rows"
            cursor = self._request["epoch"], self._request["offset"]
            if cursor == self._blamed_at or len(self._members) == 1:
                return False
            self._blamed_at = cursor
        if isinstance(error, Laggard):
            self._patience *= 2  # The step may be slow wherever it runs.
        for replica, cause in {
            failure.replica: error,
            **(route.silent() if isinstance(route, Stripes) else {}),
        }.items():
            roster.drop(replica, cause)
        self._announce = True
        return bool(roster.members())

    def _leave(self) -> None:
        route, self._route = self._route, None
        if route:
            route.close()

    def report(self, stream: str, seconds: dict[str, float]) -> None:
        if self._route:
            self._route.report(stream, seconds)

    def interrupt(self) -> None:
        self._interrupted = True
        if route := self._route:
            with contextlib.suppress(OSError):
                route.interrupt()

    def close(self) -> None:
        self._roster.active = False
        self._leave()
