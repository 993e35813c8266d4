"""Walks a rank through its epochs. No I/O: to read a spooled order, it yields a `Pull` and is sent the reply."""

import contextlib
import itertools
from collections.abc import Generator
from typing import Any, NamedTuple

from dataservice.engine.recipe import Outline, Piece, Pulled, Share
from dataservice_client import frames
from dataservice_client.errors import ConfigError, NotFound
from dataservice_client.striping import step_owner


class Pull(NamedTuple):
    epoch: int
    start: int
    size: int


class End(NamedTuple):
    epoch: int
    offset: int

    def frame(self) -> bytes:
        return frames.notice("end", {"epoch": self.epoch, "end": self.offset})


Plan = Generator[Piece | End | Pull, Any, None]


def first_offset(outline: Outline, epoch: int, offset: int) -> int:
    """Return where a stream starts, or refuse a cursor from which the epoch cannot be dealt."""
    offset = offset or (outline.start if epoch == 0 else 0)
    if outline.length is not None and not outline.spooled and offset > outline.length:
        raise ConfigError(f"offset={offset} is past the end of an epoch of {outline.length}")
    outline.dealing.check(offset, outline.length)
    return offset


def plan(outline: Outline, epoch: int, offset: int, epochs: int | None, share: Share | None = None) -> Plan:
    for number in itertools.count(epoch) if epochs is None else range(epoch, epoch + epochs):
        end = yield from _epoch(outline, number, offset, share)
        yield End(number, end)
        if end == 0:  # Nothing in this epoch, so do not race through endless others.
            return
        offset = 0


def one_step(outline: Outline, epoch: int, step: int) -> Plan:
    """Plan the batch that an unbroken epoch has at `step`."""
    dealing, start = outline.dealing, first_offset(outline, epoch, 0)
    # From the step before, since where the last one starts depends on the tail rule.
    before = max(0, step - 1)
    if outline.length is None or step < dealing.steps(outline.length):
        steps = _epoch(outline, epoch, start + before * dealing.global_batch, None)
        with contextlib.suppress(StopIteration):
            item = next(steps)
            while isinstance(item, Pull) or dealing.step_at(item.offset - start) < step:
                item = steps.send((yield item) if isinstance(item, Pull) else None)
            yield item
            return
    count = "" if outline.facts["steps"] is None else f", of the {outline.facts['steps']} that it has from step 0"
    raise NotFound(f"rank {dealing.rank} has no step {step} in an epoch{count}")


def _epoch(outline: Outline, epoch: int, offset: int, share: Share | None) -> Generator[Piece | Pull, Any, int]:
    dealing, spooled = outline.dealing, outline.spooled
    length = None if spooled else outline.length
    spool: list[Any] = []  # The items from `offset` on.
    head: list[Any] = []
    dealing.check(offset, length)
    while True:
        while spooled and length is None and len(spool) < dealing.lookahead:
            pulled: Pulled = yield Pull(epoch, offset + len(spool), max(outline.pull_size, dealing.global_batch))
            spool += pulled.items
            length, head = pulled.length, pulled.head
        if spooled and len(spool) < dealing.lookahead:  # Not sooner, so that every rank fails at the same step.
            dealing.check(offset, length)
        end = dealing.advance(offset, length)
        if end == offset:
            return offset
        mine = dealing.positions(offset, end)
        others = share and share.by == "steps" and step_owner(dealing.step_at(offset), share.weights) != share.replica
        if mine and not others:
            items = None
            if spooled:
                items = spool[mine.start - offset : min(mine.stop, end) - offset]
                items += [head[position % end] for position in range(max(mine.start, end), mine.stop)]
            yield Piece(epoch, offset, end, dealing.advance(end, length) == end, mine.start, mine.stop, items)
        del spool[: end - offset]
        offset = end
