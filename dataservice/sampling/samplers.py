"""The samplers that need nothing but the dataset's length."""

import itertools
from collections.abc import Iterator, Sized
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from dataservice import hashing
from dataservice.sampling import permutation
from dataservice.sampling.arguments import Count, Flag, Integers, Length, Rank, Seed, WorldSize, checked
from dataservice.sampling.base import Call, Sampler
from dataservice.sampling.order import LONGEST, Order, Setting
from dataservice_client.errors import ConfigError


def _dataset_first(name: str, positional: tuple[Any, ...], keywords: dict[str, Any]) -> Call:
    """Accept torch's calls, which begin with the dataset, beside MindSpore's, which have none."""
    if positional and isinstance(positional[0], Sized) and not isinstance(positional[0], str):
        return positional[1:], {**keywords, name: positional[0]}
    return positional, keywords


class SequentialSampler(Sampler):
    """The samples in order, from `start_index` on, and at most `num_samples` of them (0 or null: no limit)."""

    @checked
    def __init__(
        self,
        start_index: Count | None = None,
        num_samples: Count | None = None,
        *,
        data_source: Length | None = None,
        child: Sampler | None = None,
    ) -> None:
        super().__init__(num_samples, child)
        self.start_index = start_index or 0

    @classmethod
    def call(cls, positional: tuple[Any, ...], keywords: dict[str, Any]) -> Call:
        return _dataset_first("data_source", positional, keywords)

    def pick(self, below: Order, setting: Setting, key: int) -> Order:
        start = self.start_index
        if start and start >= below.length:
            raise ConfigError(f"SequentialSampler: start_index is {start}, but there are only {below.length} samples")
        length = min(below.length - start, self.num_samples or LONGEST)
        return Order(length, lambda epoch, positions: positions + start, fixed=True)

    def stream(self, setting: Setting, epoch: int) -> Iterator[int]:
        if self.child is None or not self.child.is_spooled():
            return super().stream(setting, epoch)
        rest = itertools.islice(self.child.stream(self.narrow(setting), epoch), self.start_index, None)
        return itertools.islice(rest, self.num_samples or None)  # Lazily: this is how to cut an endless child.


class RandomSampler(Sampler):
    """A new random order each epoch.

    `num_samples` is the epoch's length (0 or null: the dataset's). With `replacement` each draw is independent;
    without it, an epoch longer than the dataset runs through one shuffle after another. `seed` replaces the loader's.
    """

    shuffle = True

    @checked
    def __init__(
        self,
        replacement: Flag = False,
        num_samples: Count | None = None,
        *,
        seed: Seed | None = None,
        data_source: Length | None = None,
        child: Sampler | None = None,
    ) -> None:
        super().__init__(num_samples, child)
        self.replacement = replacement

    @classmethod
    def call(cls, positional: tuple[Any, ...], keywords: dict[str, Any]) -> Call:
        return _dataset_first("data_source", positional, keywords)

    def pick(self, below: Order, setting: Setting, key: int) -> Order:
        size, length = below.length, self.num_samples or below.length
        if length and not size:
            raise ConfigError(f"RandomSampler cannot draw {length} samples from none")
        if not self.replacement:
            return Order.shuffled(key, size, length)
        return Order(length, lambda epoch, at: permutation.below(hashing.derive(hashing.key(key, epoch), at), size))


class SubsetSampler(Sampler):
    """The given `indices` in their order, repeats kept, and at most `num_samples` of them (0 or null: no limit)."""

    @checked
    def __init__(self, indices: Integers, num_samples: Count | None = None, *, child: Sampler | None = None) -> None:
        super().__init__(num_samples, child)
        self.indices = np.asarray(indices)

    def own_size(self) -> int | None:
        return LONGEST if self.child is None else None

    def own_num_samples(self) -> int:
        return min(len(self.indices), self.num_samples or LONGEST)

    def pick(self, below: Order, setting: Setting, key: int) -> Order:
        return self._listed(self.own_num_samples(), below)

    def _listed(self, count: int, below: Order) -> Order:
        indices = self.indices[:count]
        if len(bad := indices[(indices < 0) | (indices >= below.length)]):
            raise ConfigError(f"{self.name}: the index {bad[0]} is outside 0 to {below.length - 1}")
        return Order.listed(indices)


class SubsetRandomSampler(SubsetSampler):
    """The given `indices` in a new order each epoch, cut to `num_samples` after the shuffle.

    `seed` replaces the loader's.
    """

    shuffle = True

    @checked
    def __init__(
        self,
        indices: Integers,
        num_samples: Count | None = None,
        *,
        seed: Seed | None = None,
        child: Sampler | None = None,
    ) -> None:
        super().__init__(indices, num_samples, child=child)

    def pick(self, below: Order, setting: Setting, key: int) -> Order:
        size = len(self.indices)
        return Order.shuffled(key, size, self.own_num_samples()).over(self._listed(size, below))


class DistributedSampler(Sampler):
    """One strided shard: every `num_shards`-th sample, from `shard_id` on.

    Loaders shard by themselves; use this only to reproduce torch's or MindSpore's shards. A loader does not deal it
    again, and resumes it only with as many shards. `num_shards` and `shard_id` (or torch's `num_replicas` and `rank`)
    default to the loader's world size and rank. Shards are made equal by wrapping round, or with `drop_last` by
    cutting. With an `offset` of 0 or more they are left unequal, and sample i goes to shard (i + offset) mod
    num_shards. `num_samples` limits each shard. `seed` replaces the loader's.
    """

    apart = ("num_shards", "shard_id", "num_replicas", "rank")

    @checked
    def __init__(
        self,
        num_shards: WorldSize | None = None,
        shard_id: Rank | None = None,
        shuffle: Flag = True,
        num_samples: Count | None = None,
        offset: Annotated[int, Field(strict=True, ge=-1, le=LONGEST)] = -1,
        *,
        num_replicas: WorldSize | None = None,
        rank: Rank | None = None,
        seed: Seed | None = None,
        drop_last: Flag = False,
        dataset: Length | None = None,
        child: Sampler | None = None,
    ) -> None:
        super().__init__(num_samples, child)
        if None not in (num_shards, num_replicas) or None not in (shard_id, rank):
            raise ConfigError("DistributedSampler takes num_shards and shard_id, or num_replicas and rank, not both")
        self.num_shards, self.shard_id = num_shards or num_replicas, rank if shard_id is None else shard_id
        self.shuffle, self.offset, self.drop_last = shuffle, offset, drop_last
        if self.num_shards and (self.shard_id or 0) >= self.num_shards:
            raise ConfigError(f"DistributedSampler: shard {self.shard_id} is outside 0 to {self.num_shards - 1}")

    @classmethod
    def call(cls, positional: tuple[Any, ...], keywords: dict[str, Any]) -> Call:
        rest, keywords = _dataset_first("dataset", positional, keywords)
        if len(rest) == len(positional):
            return rest, keywords
        return rest[:3], {**keywords, **dict(zip(("seed", "drop_last"), rest[3:], strict=False))}

    def shards(self, setting: Setting | None = None) -> int:
        return self.num_shards or (1 if setting is None else setting.world_size)

    def pick(self, below: Order, setting: Setting, key: int) -> Order:
        size, (shard, shards) = below.length, setting.place(self.name, self.shard_id, self.num_shards)
        if self.offset > shards:
            raise ConfigError(
                f"DistributedSampler: offset is {self.offset}; with {shards} shards it is at most {shards}"
            )
        first = shard if self.offset < 0 else (shard - self.offset) % shards
        length = size // shards if self.drop_last else len(range(0 if self.offset < 0 else first, size, shards))
        strided = Order(min(length, self.num_samples or length), lambda epoch, at: (first + at * shards) % size, True)
        return strided.over(Order.shuffled(key, size, size)) if self.shuffle else strided
