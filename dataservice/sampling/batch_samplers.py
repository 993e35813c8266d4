"""Samplers that yield lists of indices."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from dataservice.config.specs import Tail
from dataservice.hashing import Indices
from dataservice.sampling.arguments import Count, Flag, Length, Rank, Seed, Size, WorldSize, checked
from dataservice.sampling.base import Call, Sampler
from dataservice.sampling.dealing import Dealing
from dataservice.sampling.order import LONGEST, Order, Setting, slots_by_number
from dataservice_client.errors import ConfigError


class Batching(Sampler):
    """A sampler of batches: all of its child's order, or of the dataset's, shuffled or not."""

    batches = True
    batch_size: int | None = None
    drop_last = False

    def pick(self, below: Order, setting: Setting, key: int) -> Order:
        return Order.shuffled(key, below.length, below.length) if self.shuffle else Order.plain(below.length)

    def stream(self, setting: Setting, epoch: int) -> Iterator[int]:
        if self.child is None or self.shuffle:
            return super().stream(setting, epoch)
        return self.child.stream(self.narrow(setting), epoch)


class BatchSampler(Batching):
    """Cuts the order of `sampler` into batches of `batch_size` (default: the loader's), which are dealt whole.

    Without a `sampler` it takes the whole dataset, shuffled if `shuffle`. `drop_last` drops a short last batch.
    """

    @checked
    def __init__(
        self,
        sampler: Sampler | None = None,
        batch_size: Size | None = None,
        drop_last: Flag = False,
        *,
        shuffle: Flag = False,
        dataset: Length | None = None,
        child: Sampler | None = None,
    ) -> None:
        if sampler is not None and child is not None:
            raise ConfigError("BatchSampler: `sampler` and `child` mean the same; give one")
        if sampler is not None and (shuffle or dataset is not None):
            raise ConfigError("BatchSampler: `sampler` decides the order, so it goes with neither shuffle nor dataset")
        super().__init__(None, sampler or child)
        self.batch_size, self.drop_last, self.shuffle = batch_size, drop_last, shuffle

    @classmethod
    def call(cls, positional: tuple[Any, ...], keywords: dict[str, Any]) -> Call:
        if len(positional) == 1 and hasattr(positional[0], "__getitem__") and not isinstance(positional[0], Iterable):
            return (), {**keywords, "dataset": positional[0]}  # Paddle's calls begin with the dataset.
        return positional, keywords

    def count(self, setting: Setting) -> int | None:
        rows = super().count(setting)
        return None if rows is None else Dealing(self.batch_size or 1, drop_last=self.drop_last).steps(rows)

    def items(self, setting: Setting, epoch: int) -> Iterator[list[int]]:
        rows, size = self.stream(setting, epoch), self.batch_size or 1
        while len(batch := list(itertools.islice(rows, size))) >= (size if self.drop_last else 1):
            yield batch


class Dealt(Batching):
    """A sampler that stands for a global order and a way to deal it, so it resumes on any world size."""

    apart = (
        *("batch_size", "micro_batch_size", "drop_last", "consumed_samples"),
        *("num_replicas", "rank", "data_parallel_size", "data_parallel_rank"),
    )
    pads: ClassVar[bool] = False
    """Whether it pads where a loader would by default deal the tail exactly."""
    endless: ClassVar[bool] = False
    start = 0

    def _deal(self, batch_size: int | None, rank: int | None, world_size: int | None, shuffle: bool) -> None:
        self.batch_size, self.rank, self.world_size, self.shuffle = batch_size, rank, world_size, shuffle
        if world_size and (rank or 0) >= world_size:
            raise ConfigError(f"{self.name}: rank {rank} is outside 0 to {world_size - 1}")

    def is_sharded(self) -> bool:
        return (self.world_size or 1) > 1 or super().is_sharded()

    def dealing(self, setting: Setting, tail: Tail = "pad") -> Dealing:
        rank, world_size = setting.place(self.name, self.rank, self.world_size)
        tail = "pad" if self.pads and tail == "exact" else tail
        dealing = Dealing(self.batch_size or 1, rank, world_size, tail, self.drop_last)
        sharded = any(link.shards(setting) > 1 for link in self.links())
        return replace(dealing, rank=0, world_size=1) if sharded else dealing

    def count(self, setting: Setting) -> int | None:
        rows = super().count(setting)
        return None if rows is None or self.endless else self.dealing(setting).steps(rows)

    def items(self, setting: Setting, epoch: int) -> Iterator[list[int]]:
        setting = self.narrow(setting)
        below, dealing, offset = self.below(setting, epoch), self.dealing(setting), 0 if epoch else self.start
        order = self.over(below, setting)
        while (end := dealing.advance(offset, order.length)) > offset:
            yield order.at(epoch, np.array(dealing.positions(offset, end)) % order.length).tolist()
            offset = end


class DistributedBatchSampler(Dealt):
    """Paddle's sampler: each rank takes its contiguous piece of every global batch, and the tail is padded.

    Filler is false in `info.valid`. `batch_size`, `num_replicas`, `rank` and `seed` default to the loader's.
    `drop_last` drops a short last global batch.
    """

    pads = True

    @checked
    def __init__(
        self,
        dataset: Length | None = None,
        batch_size: Size | None = None,
        num_replicas: WorldSize | None = None,
        rank: Rank | None = None,
        shuffle: Flag = False,
        drop_last: Flag = False,
        *,
        seed: Seed | None = None,
        child: Sampler | None = None,
    ) -> None:
        super().__init__(None, child)
        self._deal(batch_size, rank, num_replicas, shuffle)
        self.drop_last = drop_last


class CyclicSampler(Dealt):
    """LiBai's training sampler: full batches for ever, one pass after another, each shuffled anew if `shuffle`.

    A batch may span two passes, so no sample is left out. The stream starts after `consumed_samples`, counted over all
    ranks. `micro_batch_size`, `data_parallel_rank`, `data_parallel_size` and `seed` default to the loader's.
    """

    endless = True

    @checked
    def __init__(
        self,
        dataset: Length | None = None,
        micro_batch_size: Size | None = None,
        shuffle: Flag = False,
        consumed_samples: Count = 0,
        data_parallel_rank: Rank | None = None,
        data_parallel_size: WorldSize | None = None,
        seed: Seed | None = None,
        *,
        child: Sampler | None = None,
    ) -> None:
        super().__init__(None, child)
        self._deal(micro_batch_size, data_parallel_rank, data_parallel_size, shuffle)
        self.start = consumed_samples

    def pick(self, below: Order, setting: Setting, key: int) -> Order:
        if not (size := below.length):
            raise ConfigError("CyclicSampler cannot cycle through no samples")
        return Order.shuffled(key, size, LONGEST) if self.shuffle else Order(LONGEST, lambda epoch, at: at % size, True)

    def over(self, below: Order, setting: Setting) -> Order:
        if below.fixed:
            return super().over(below, setting)
        picked = self.pick(below, setting, self.key(setting))

        # Each pass takes a new epoch of a random child, or what it did not draw at first would never come.
        def at(epoch: int, positions: Indices) -> Indices:
            numbers, rows = positions // below.length, picked.at(epoch, positions)
            for number, inside in slots_by_number(numbers):
                rows[inside] = below.at((epoch << 32) + number, rows[inside])
            return rows

        return Order(LONGEST, at)

    def stream(self, setting: Setting, epoch: int) -> Iterator[int]:
        if not self.is_spooled():
            yield from Sampler.stream(self, setting, epoch)
            return
        for number in itertools.count(epoch << 32):
            rows = super().stream(setting, number) if not self.shuffle else self._shuffled_pass(setting, number)
            if (first := next(rows, None)) is None:
                raise ConfigError("CyclicSampler cannot cycle through no samples")
            yield first
            yield from rows

    def _shuffled_pass(self, setting: Setting, epoch: int) -> Iterator[int]:
        below = self.below(self.narrow(setting), epoch)
        return super().pick(below, setting, self.key(setting)).over(below).walk(epoch)

    def items(self, setting: Setting, epoch: int) -> Iterator[list[int]]:
        if not self.is_spooled():
            return super().items(setting, epoch)
        rows, dealing = (
            itertools.islice(self.stream(setting, epoch), 0 if epoch else self.start, None),
            self.dealing(setting),
        )
        own = dealing.positions(0, dealing.global_batch)
        return (list(itertools.islice(rows, dealing.global_batch))[own.start : own.stop] for _ in itertools.count())


class SingleRoundSampler(Dealt):
    """LiBai's evaluation sampler: one pass, whose end follows the loader's `tail`, so by default it has no filler.

    `micro_batch_size`, `data_parallel_rank`, `data_parallel_size` and `seed` default to the loader's. `drop_last` drops
    a short last global batch.
    """

    @checked
    def __init__(
        self,
        dataset: Length | None = None,
        micro_batch_size: Size | None = None,
        shuffle: Flag = False,
        data_parallel_rank: Rank | None = None,
        data_parallel_size: WorldSize | None = None,
        seed: Seed | None = None,
        drop_last: Flag = False,
        *,
        child: Sampler | None = None,
    ) -> None:
        super().__init__(None, child)
        self._deal(micro_batch_size, data_parallel_rank, data_parallel_size, shuffle)
        self.drop_last = drop_last
