"""Reads an order that can only be read from its start: a user's sampler, or an iterable dataset."""

import itertools
import traceback
from collections.abc import Callable, Iterator
from typing import Any

from dataservice.config.context import progress
from dataservice.engine import pickling
from dataservice.engine.recipe import Pulled
from dataservice.hashing import Draws, key
from dataservice.seeding import seed_globals
from dataservice_client.errors import SampleError

_END = object()


def iterate_dataset(name: str, dataset: Any, seed: int, epoch: int) -> Iterator[Any]:
    """Yield an iterable dataset's samples, seeding before each: other tasks use the generators in between."""
    draws, position = Draws(key("iterable", seed, epoch)), 0
    try:
        if hasattr(dataset, "set_epoch"):
            dataset.set_epoch(epoch)
        seed_globals(draws.key())
        samples = iter(dataset)
        for position in itertools.count():  # noqa: B007 - the error below names it
            seed_globals(draws.key())
            if (sample := next(samples, _END)) is _END:
                return
            yield sample
    except (Exception, SystemExit) as error:  # Its iterator is dead now, so nothing can be skipped.
        message = f"sample {position} of {name!r}: {type(error).__name__}: {error}"
        raise SampleError(message, dataset=name, index=position, traceback=traceback.format_exc()) from error


class Feed:
    """One stream's place in such an order. It holds nothing that replaying cannot restore."""

    def __init__(self, begin: Callable[[int], Iterator[Any]], head_size: int, *, pickled: bool) -> None:
        self._begin, self._head_size, self._pickled = begin, head_size, pickled
        self._items: Iterator[Any] = iter(())
        self._epoch, self._position = -1, 0
        self._head: list[Any] = []

    def pull(self, epoch: int, start: int, size: int) -> Pulled:
        if epoch != self._epoch or start < self._position:
            self._items, self._position, self._head = self._begin(epoch), 0, []
        self._epoch = -1  # Until this pull has succeeded: after an error, the iterator would seem merely to have ended.
        taken = []
        for item in itertools.islice(self._items, start + size - self._position):
            if self._position >= start or self._position < self._head_size:
                item = pickling.dumps(item) if self._pickled else item
                if self._position >= start:
                    taken.append(item)
                if self._position < self._head_size:
                    self._head.append(item)
            if self._position < start or self._pickled:
                progress("replaying" if self._position < start else "", self._position, start)
            self._position += 1
        self._epoch = epoch
        return Pulled(taken, self._position, self._head) if len(taken) < size else Pulled(taken, None, [])
