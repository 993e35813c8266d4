"""One pass over an epoch: takes frames from a stream, and moves the loader's cursor as it delivers them."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self

from . import ranks
from .cursor import Position, to_state
from .errors import SampleError
from .frames import Frame
from .receiver import Stream
from .wire import Array

if TYPE_CHECKING:
    from .loader import BaseLoader


@dataclass(frozen=True, slots=True)
class BatchInfo:
    """About the batch just delivered."""

    indices: Array
    """Each row's index in the dataset."""
    valid: Array
    """False for rows that are filler."""
    epoch: int
    step: int
    skipped: list[dict[str, Any]]
    """The samples that `on_error="skip"` dropped from this batch, each with its `index`, `file` and `detail`."""
    _position: Position = field(repr=False)
    _facts: Mapping[str, Any] = field(repr=False)

    @property
    def state(self) -> dict[str, Any]:
        """The state that resumes right after this batch, for wrappers that read ahead."""
        return to_state(self._position, self._facts)


class Iteration:
    """One pass over an epoch. It picks its start at its first batch, so `set_epoch` may come after `iter`."""

    _stream: Stream | None = None

    def __init__(self, loader: "BaseLoader") -> None:
        ranks.refuse_loader_workers()
        loader._locate()
        loader._cursor.check_in_step(loader._facts)
        self._loader = loader
        self._epoch = self._skipped = 0
        self._step: int | None = None
        self._over = False
        self._left_at: float | None = None

    def __iter__(self) -> Self:
        return self

    def __aiter__(self) -> Self:
        return self

    def __del__(self) -> None:
        if self._stream:
            self._loader._release(self._stream)

    def _begin(self) -> Stream | None:
        """Return this pass's stream, or None if the pass is over."""
        loader = self._loader
        if self._stream or self._over:
            return self._stream
        start = loader._cursor.start(endless=loader._facts.get("endless", False))
        self._epoch = start.epoch
        if start.finished:
            loader._cursor.move(start, first=True)
            self._over = True
            return None
        parked, loader._parked = loader._parked, None
        if parked and parked[0].usable and Position(parked[1]) == start:
            self._stream = parked[0]
        else:
            if parked:
                loader._release(parked[0])
            self._stream = loader._open(start, epochs=None)
        return self._stream

    def _stop(self, *, park: bool) -> None:
        loader, stream = self._loader, self._stream
        self._stream, self._over = None, True
        if stream and park and not loader._parked:
            loader._parked = stream, self._epoch + 1
        elif stream:
            loader._release(stream)

    def _advance(self, stream: Stream) -> Frame | None:
        """Take one frame, and return it if it is a batch to deliver."""
        loader = self._loader
        try:
            frame = stream.take(*loader._timeouts)
            if frame.kind == "open":
                loader._facts = frame.info
            elif frame.info["epoch"] == self._epoch:
                return self._record(frame)
        except BaseException:
            # Never `_over`: a caller that swallows the error must not see a clean, short epoch.
            stream.close()
            raise
        return None

    def _record(self, frame: Frame) -> Frame | None:
        loader, info = self._loader, frame.info
        skipped = info.get("skipped", [])
        self._skipped += len(skipped)
        if self._skipped > (limit := loader._facts["max_skipped"]):
            last = {name: value for name, value in skipped[-1].items() if name not in ("error", "detail")}
            cause = skipped[-1]["detail"]
            raise SampleError(f"more than max_skipped={limit} samples failed in this epoch; the last: {cause}", **last)
        position = Position(self._epoch, info["end"], frame.kind == "end" or info["last"])
        loader._cursor.move(position, first=self._step is None)
        if position.finished:
            self._stop(park=True)
        if frame.kind == "end":
            return None
        self._step = info["step"] if self._step is None else self._step + 1
        loader._info = BatchInfo(frame.indices, frame.valid, self._epoch, self._step, skipped, position, loader._facts)
        return frame

    def _deliver(self, frame: Frame, asked_at: float) -> Any:
        loader, stats = self._loader, self._loader.stats
        if loader._delivery:
            loader._delivery.hand_over(frame.batch)
        stats.batches += 1
        stats.samples += len(frame.indices)
        stats.bytes += frame.size
        stats.skipped += len(loader.info.skipped)
        stats.consumer_seconds += asked_at - (self._left_at or asked_at)
        self._left_at = time.perf_counter()
        stats.add_wait(self._left_at - asked_at)
        return frame.batch

    def __next__(self) -> Any:
        asked_at = time.perf_counter()
        while stream := self._begin():
            if frame := self._advance(stream):
                return self._deliver(frame, asked_at)
        raise StopIteration

    async def __anext__(self) -> Any:
        import asyncio

        asked_at = time.perf_counter()
        while stream := self._begin():
            # Only the waiting leaves this thread, so a cancelled call loses no batch.
            await asyncio.to_thread(stream.wait, *self._loader._timeouts)
            if frame := self._advance(stream):
                return self._deliver(frame, asked_at)
        raise StopAsyncIteration
