"""An order maps the positions of an epoch to indices. Samplers make one from the order below them."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from dataservice import hashing
from dataservice.hashing import Indices
from dataservice.sampling.permutation import Passes
from dataservice_client.errors import ConfigError
from dataservice_client.wire import Array

if TYPE_CHECKING:
    from dataservice.sampling.base import Sampler

LONGEST = 1 << 62
"""The most positions that an epoch may have. It is also the length of an endless order."""
HELD = 1 << 25
"""The most indices of a child that a parent may hold in memory, beyond the dataset's own length."""
_TABULATED = 1 << 16


def slots_by_number(numbers: Indices) -> Iterator[tuple[int, Indices]]:
    """Yield each distinct number with the places where it stands."""
    slots = np.argsort(numbers, kind="stable")
    for group in np.split(slots, np.flatnonzero(np.diff(numbers[slots])) + 1):
        if len(group):
            yield numbers.item(group[0]), group


def _no_lengths(field: str | None) -> Array:
    raise ConfigError("the samples' lengths are not known here; give the sampler `lengths`")


@dataclass
class Data:
    """What samplers may know of a dataset."""

    length: int | None
    """None for an iterable dataset."""
    labels: Callable[[str], Array | None] = lambda column: None
    lengths: Callable[[str | None], Array] = _no_lengths
    """Every sample's length in a field, or in the default field."""
    sampler: "Sampler | None" = None
    """The dataset's own order, which a loader may not replace."""
    dataset: Any = None
    """Offered to the constructor of a user's sampler."""


@dataclass(frozen=True)
class Order:
    length: int
    at: Callable[[int, Indices], Indices]
    """Takes an epoch and positions below `length`."""
    fixed: bool = False
    """Whether every epoch is the same."""

    @classmethod
    def plain(cls, length: int) -> "Order":
        return cls(length, lambda epoch, positions: positions, fixed=True)

    @classmethod
    def listed(cls, indices: Indices) -> "Order":
        return cls(len(indices), lambda epoch, positions: indices.take(positions), fixed=True)

    @classmethod
    def shuffled(cls, key: int, size: int, length: int) -> "Order":
        """Return `length` positions of passes over `size` values, in a new order for each pass and epoch."""
        passes = functools.lru_cache(2)(lambda epoch: Passes(hashing.key(key, epoch), size))
        if length <= size:
            return cls(length, lambda epoch, positions: passes(epoch).first(positions))
        return cls(length, lambda epoch, positions: passes(epoch).at(positions))

    def over(self, below: "Order") -> "Order":
        """Return the order that picks this one's positions from `below`."""
        fixed = self.fixed and below.fixed
        return Order(self.length, lambda epoch, positions: below.at(epoch, self.at(epoch, positions)), fixed)

    def tabulated(self) -> "Order":
        """Return the same order, computed an epoch at a time if it is short."""
        if self.fixed or not 0 < self.length <= _TABULATED:
            return self
        table = functools.lru_cache(2)(lambda epoch: self.at(epoch, np.arange(self.length)))
        return Order(self.length, lambda epoch, positions: table(epoch).take(positions))

    def walk(self, epoch: int) -> Iterator[int]:
        for start in range(0, self.length, 4096):
            yield from self.at(epoch, np.arange(start, min(start + 4096, self.length))).tolist()


@dataclass(frozen=True)
class Setting:
    """The stream that a sampler runs in."""

    data: Data
    size: int
    """How many of the dataset's samples may be drawn."""
    seed: int = 0
    rank: int = 0
    world_size: int = 1
    shuffle: bool = False

    def place(self, sampler: str, rank: int | None, world_size: int | None) -> tuple[int, int]:
        """Return the rank and world size of a sampler that may name its own."""
        world_size = self.world_size if world_size is None else world_size
        if rank is None and 1 < world_size != self.world_size:
            raise ConfigError(
                f"{sampler} is set for {world_size} ranks and names no rank, but the loader has {self.world_size}; "
                "give it both numbers, or neither"
            )
        rank = self.rank % world_size if rank is None else rank
        if not 0 <= rank < world_size:
            raise ConfigError(f"{sampler}: rank {rank} is outside 0 to {world_size - 1}")
        if world_size == self.world_size and rank != self.rank:
            raise ConfigError(
                f"{sampler} is set for rank {rank} of {world_size}, but the loader is rank {self.rank}, so ranks would "
                "repeat one another's samples; leave the rank out of the sampler"
            )
        return rank, world_size
