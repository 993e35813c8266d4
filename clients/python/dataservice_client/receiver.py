"""Keeps a stream flowing on a background thread: prefetch, and reconnection at the exact place."""

import atexit
import os
import random
import ssl
import threading
import time
import weakref
from collections import deque
from collections.abc import Iterator
from typing import Any

from .errors import ConfigError, DataServiceError, DatasetChanged, ProtocolError, Timeout, Unavailable, from_json
from .frames import Frame
from .frameworks import Delivery
from .stats import Stats
from .transports.base import Connection, Dial

_PREFETCH_BYTES = 16 << 20
_REPORT_SECONDS, _NAP = 2.0, 0.25
_NOT_TLS = ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE")
_jitter = random.SystemRandom()  # The trainer's global generator is not ours to draw from.


class Stream:
    """The frames of a request, unbroken by cuts and restarts. The reading thread does all the work."""

    def __init__(self, dial: Dial, request: dict[str, Any], delivery: Delivery, stats: Stats) -> None:
        self._dial, self._request, self._delivery, self._stats = dial, dict(request), delivery, stats
        self._connection: Connection | None = None
        self._facts: dict[str, Any] | None = None
        self._closed = threading.Event()
        self._pid = os.getpid()
        self._reported = time.monotonic()
        self.failure: Exception | None = None
        self._met = request.get("fingerprint") is not None
        """Whether this loader has ever been answered, so that an outage is not taken for a wrong address."""
        self._progress: Any = None
        self._frames = self._read()

    @property
    def usable(self) -> bool:
        return self._pid == os.getpid() and not self._closed.is_set()

    def take(self, timeout: float, patience: float) -> Frame:
        return next(self._frames)

    def wait(self, timeout: float, patience: float) -> None:
        """Return when `take` would."""

    def close(self) -> None:
        if self.usable:  # In a forked child, the socket is still the parent's.
            self._closed.set()
            if connection := self._connection:
                connection.interrupt()

    def _read(self) -> Iterator[Frame]:
        delay = 0.02
        while not self._closed.is_set():
            try:
                self._connection = connection = self._dial(self._request)
                try:
                    for frame in self._follow(connection):
                        if frame.kind != "open":
                            delay = 0.02
                        self.failure = None
                        yield frame
                        del frame
                finally:
                    connection.close()
            except (OSError, Unavailable) as error:
                if isinstance(error, ssl.SSLError) and error.reason in _NOT_TLS and not self._met:
                    raise ConfigError(f"{self._dial} does not speak TLS; use http:// or ws://") from error
                self.failure = error
                self._met |= isinstance(error, Unavailable) and "retry_after" in error.details
                asked = error.details.get("retry_after", 0) if isinstance(error, Unavailable) else 0
                self._closed.wait(max(delay, min(asked, 30)) * _jitter.uniform(0.5, 1.5))
                delay = min(2 * delay, 1.0)
        raise DataServiceError("the loader was closed")

    def _follow(self, connection: Connection) -> Iterator[Frame]:
        request = self._request
        while not self._closed.is_set():
            frame = connection.read_frame(self._delivery.buffers)
            info, self._met = frame.info, True
            if frame.kind == "error":
                raise from_json(info)
            if frame.kind == "beat":
                self._beat(connection, info)
                continue
            if frame.kind == "open":
                self._stats.transport = connection.transport
                if self._facts:
                    self._stats.reconnects += 1
                    if any(info[name] != self._facts[name] for name in ("spec", "order")):
                        raise DatasetChanged(f"the loader {request['loader']!r} was redefined while it was being read")
                    continue
                self._facts = info
                request.update(fingerprint=info["fingerprint"], version=info["version"], offset=info["offset"])
            elif (info["epoch"], info.get("offset", request["offset"])) != (request["epoch"], request["offset"]):
                raise ProtocolError(f"expected epoch {request['epoch']} at {request['offset']}, but got {info}")
            elif frame.kind == "end":
                request.update(epoch=info["epoch"] + 1, offset=0)
            else:
                request["offset"] = info["end"]
                began = time.perf_counter()
                frame.batch = self._delivery.prepare(frame.batch, frame.steps)
                frame.steps, frame.indices, frame.valid = [], frame.indices.copy(), frame.valid.copy()
                self._stats.finish_seconds += time.perf_counter() - began
            yield frame
            del frame  # Or its buffer would miss the next read.

    def _beat(self, connection: Connection, info: dict[str, Any]) -> None:
        now, stats = time.monotonic(), self._stats
        self.failure, self._progress = None, info.get("progress")
        stats.add_server(info.get("counts", {}))
        if "stream" in info and now - self._reported > _REPORT_SECONDS:
            self._reported = now
            connection.report(info["stream"], stats.report())


class Receiver(Stream):
    """A stream that is read ahead of the trainer. Its thread does not refer to the loader, which can be collected."""

    def __init__(self, dial: Dial, request: dict[str, Any], delivery: Delivery, stats: Stats, prefetch: int | None):
        super().__init__(dial, request, delivery, stats)
        self._prefetch = prefetch
        self._ready: deque[Frame | BaseException] = deque()
        self._changed = threading.Condition()
        self._refill_at = -1
        self._thread = threading.Thread(target=self._run, name="dataservice-receiver", daemon=True)
        _receivers.add(self)
        self._thread.start()

    def _run(self) -> None:
        try:
            for frame in self._frames:
                depth = self._prefetch or min(64, max(2, _PREFETCH_BYTES // (frame.size + 1)))
                with self._changed:
                    self._ready.append(frame)
                    del frame
                    self._changed.notify_all()
                    # Small batches are refilled many at a time: waking this thread costs more than one of them.
                    self._refill_at = depth * 3 // 4
                    if len(self._ready) >= depth:
                        self._changed.wait_for(lambda: len(self._ready) <= self._refill_at or self._closed.is_set())
                    self._refill_at = -1
        except BaseException as error:
            with self._changed:
                if self._closed.is_set():  # Its traceback would keep the prefetched batches until a collection.
                    self._ready.clear()
                else:
                    self._ready.append(error)
                self._changed.notify_all()

    def wait(self, timeout: float, patience: float) -> None:
        """`patience` replaces `timeout` until the server has been heard from.

        Time does not count while the server's indexing advances, or while this process is suspended.
        """
        if not self._ready and self._pid == os.getpid():
            waited, progress = 0.0, self._progress
            with self._changed:
                while not self._ready and self.usable:
                    failure, before, progress = self.failure, progress, self._progress
                    waited = 0.0 if progress and progress != before else waited
                    limit = patience if failure and not self._met else timeout
                    if waited >= limit:
                        state = f"still at {progress['what']!r}" if progress else "up"
                        cause = f": {failure}" if failure else f", although the server is {state}; see `timeout`"
                        kind = Unavailable if failure else Timeout
                        raise kind(f"no batch from {self._dial} within {limit:g} s{cause}") from failure
                    began = time.monotonic()
                    self._changed.wait(min(limit - waited, _NAP))
                    waited += min(time.monotonic() - began, 2 * _NAP)
        if not self.usable:
            raise DataServiceError("this iteration was closed, or began before a fork; call iter(loader) again")

    def take(self, timeout: float, patience: float) -> Frame:
        self.wait(timeout, patience)
        try:
            item = self._ready.popleft()
        except IndexError:  # Another thread closed it just now.
            raise DataServiceError("the loader was closed") from None
        if len(self._ready) <= self._refill_at:
            with self._changed:
                self._changed.notify_all()
        if isinstance(item, BaseException):
            raise item
        return item

    def close(self) -> None:
        if self.usable:
            super().close()
            with self._changed:
                self._changed.notify_all()


_receivers: weakref.WeakSet[Receiver] = weakref.WeakSet()


@atexit.register
def _stop_receivers() -> None:
    """A thread that is still inside a framework's C++ when the interpreter ends aborts the whole process."""
    receivers, deadline = list(_receivers), time.monotonic() + 2
    for receiver in receivers:
        receiver.close()
    for receiver in receivers:
        receiver._thread.join(max(0, deadline - time.monotonic()))
