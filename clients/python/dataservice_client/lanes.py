"""One replica's part of a stream, read ahead on a thread of its own."""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from .balance import Tally
from .buffers import Buffers
from .errors import from_json
from .frames import Frame
from .transports.base import Connection

_AHEAD_BYTES, _AHEAD_FRAMES = 4 << 20, 32


class Inbox:
    """What the lanes of a stream share. `lock` guards it, and their frames and tallies."""

    def __init__(self, buffers: Buffers) -> None:
        self.buffers = buffers
        self.lock = threading.RLock()
        self.arrived = threading.Condition(self.lock)
        self.counts: dict[str, float] = {}
        self.progress: Any = None

    def beat(self) -> Frame:
        """Return all replicas' beats since the last call, as one."""
        info = {"stream": 0, "counts": self.counts, "progress": self.progress}
        self.counts, self.progress = {}, None
        return Frame("beat", info)


class Lane:
    def __init__(self, dial: Callable[[], Connection], admit: Callable[[dict[str, Any]], object], inbox: Inbox) -> None:
        self._inbox = inbox
        self._room = threading.Condition(inbox.lock)
        self._closed = False
        self._refill_at = -1
        self._made = 0
        self._stream: Any = None
        self.connection: Connection | None = None
        self.opening: Frame | None = None
        self.frames: deque[Frame] = deque()
        self.error: Exception | None = None
        """What comes after `frames`."""
        self.delivered = False
        self.tally = Tally()
        threading.Thread(target=self._run, args=(dial, admit), name="dataservice-replica", daemon=True).start()

    def _run(self, dial: Callable[[], Connection], admit: Callable[[dict[str, Any]], object]) -> None:
        try:
            with contextlib.closing(dial()) as connection:
                self.connection = connection
                while not self._closed:
                    self._read(connection, admit)
        except Exception as error:
            with self._room:
                self.error = error
                self._inbox.arrived.notify()

    def _read(self, connection: Connection, admit: Callable[[dict[str, Any]], object]) -> None:
        began = time.monotonic()
        frame = connection.read_frame(self._inbox.buffers)
        seconds = time.monotonic() - began
        if frame.kind == "error":
            raise from_json(frame.info)
        if frame.kind == "open" and not self._closed:
            admit(frame.info)
        with self._room:
            self.tally.reading += seconds if self.opening else 0
            if frame.kind == "beat":
                self._count(frame.info)
                return
            if frame.kind == "open":
                self.opening = frame
            else:
                self.tally.received += len(frame.indices)
                self.frames.append(frame)
            self._inbox.arrived.notify()
            depth = min(_AHEAD_FRAMES, _AHEAD_BYTES // (frame.size + 1) + 1)
            del frame
            if len(self.frames) >= depth:
                self._refill_at = depth // 2
                self._room.wait_for(lambda: len(self.frames) <= self._refill_at or self._closed)
                self._refill_at = -1

    def _count(self, beat: dict[str, Any]) -> None:
        inbox, tally, counts = self._inbox, self.tally, beat.get("counts", {})
        inbox.progress = beat.get("progress") or inbox.progress
        for name, value in counts.items():
            inbox.counts[name] = inbox.counts.get(name, 0) + value
        if "stream" in beat:
            self._stream = beat["stream"]
            tally.made, self._made = tally.made + beat["samples"] - self._made, beat["samples"]
            tally.working += sum(counts.get(name, 0) for name in ("read", "decode", "transform")) / beat["workers"]
            tally.starved += counts.get("starved", 0)
            tally.hits += counts.get("hits", 0)
            tally.misses += counts.get("misses", 0)

    def take(self) -> Frame:
        """Call this with the lock held."""
        self.delivered = True
        if len(self.frames) - 1 <= self._refill_at:
            self._room.notify()
        return self.frames.popleft()

    def report(self, seconds: dict[str, float]) -> None:
        if self.connection and self._stream is not None:
            self.connection.report(self._stream, seconds)

    def close(self) -> None:
        with self._room:
            self._closed = True
            self.frames.clear()
            self._room.notify()
        if self.connection:
            self.connection.interrupt()
