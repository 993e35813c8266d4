"""Turns a loader's options into one rank's view of the global order."""

import copy
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np

from dataservice import hashing
from dataservice.config.context import Bound
from dataservice.config.specs import LoaderOptions
from dataservice.hashing import Indices
from dataservice.sampling.arguments import DATASETS
from dataservice.sampling.base import Sampler
from dataservice.sampling.batch_samplers import Batching, Dealt
from dataservice.sampling.dealing import Dealing
from dataservice.sampling.order import Data, Order, Setting
from dataservice.sampling.samplers import RandomSampler, SequentialSampler
from dataservice.sampling.user import RANKS, WORLD_SIZES, UserSampler
from dataservice_client.errors import ConfigError

__all__ = ["Data", "Schedule", "schedule"]


class Schedule:
    """Which indices lie at the positions of each epoch, and how those positions are dealt."""

    dealing: Dealing
    """Rank 0 of 1 if the sampler shards itself; one position a step if positions are batches."""
    length: int | None
    """The positions in every epoch; None if endless or unknown. If `spooled`, it is only a hint."""
    endless: bool
    whole_batches: bool
    """Whether a position is a batch."""
    spooled: bool
    """Whether the order can only be read from its start, through `items` or from an iterable dataset."""
    shuffled: bool
    sharded: bool
    """Whether the sampler shards itself."""
    start: int
    """The first offset of epoch 0."""

    def __init__(self, sampler: Sampler, setting: Setting, dealing: Dealing) -> None:
        self._sampler, self._setting = sampler, setting
        links, iterable = sampler.links(), setting.data.length is None
        sharding = [link.name for link in links if link.shards(setting) > 1]
        if len(sharding) > 1:
            raise ConfigError(f"{' and '.join(sharding)} would each shard the samples; keep one of them")
        self.sharded = bool(sharding)
        self.spooled = iterable or sampler.is_spooled()
        # Nothing tells whether a user's code shuffles, so assume that it does.
        unknown = any(isinstance(link, UserSampler) and not link.is_listed() for link in links)
        self.shuffled = setting.shuffle or unknown or sampler.is_shuffled()
        self.whole_batches = sampler.batches and not isinstance(sampler, Dealt)
        self.endless, self.start = (sampler.endless, sampler.start) if isinstance(sampler, Dealt) else (False, 0)

        if isinstance(sampler, Dealt):
            dealing = replace(sampler.dealing(setting, dealing.tail), drop_last=dealing.drop_last or sampler.drop_last)
        if self.sharded:
            dealing = replace(dealing, rank=0, world_size=1)
        self.dealing = replace(dealing, batch_size=1) if self.whole_batches else dealing

        order = None if iterable else sampler.plan(setting)
        self._order = (order or Order.plain(0)).tabulated()
        self.length = None if order is None or self.endless else order.length
        self._batch_size = 1
        if self.whole_batches and isinstance(sampler, Batching):
            self._batch_size = sampler.batch_size or 1
            if order is not None:
                self.length = Dealing(self._batch_size, drop_last=sampler.drop_last).steps(order.length)

    @cached_property
    def identity(self) -> str:
        """A digest of all that decides the global order, equal on every rank."""
        links = [link.identity(self._setting) for link in self._sampler.links()]
        return hashing.digest(self._setting.seed, self._setting.shuffle, links, self._batch_size)

    def indices(self, epoch: int, positions: Indices) -> Indices:
        """Return the samples at `positions`. Those past the end of the epoch wrap round to its start."""
        if not len(positions):
            return np.empty(0, np.int64)
        return self._order.at(epoch, np.remainder(positions, self._order.length))

    def batch(self, epoch: int, position: int) -> Indices:
        """Return the batch at a position, which wraps round too."""
        start = position % (self.length or 1) * self._batch_size
        return self._order.at(epoch, np.arange(start, min(start + self._batch_size, self._order.length)))

    def items(self, epoch: int) -> Iterator[int | list[int]]:
        """Yield what lies at each position of an epoch, from the first."""
        read = self._sampler.items if self.whole_batches else self._sampler.stream
        return read(self._setting, epoch)


def schedule(
    options: LoaderOptions, sampler: Bound | None, batch_sampler: Bound | None, data: Data, rank: int, world_size: int
) -> Schedule:
    """Plan a loader's order, or raise `ConfigError`. `sampler` and `batch_sampler` replace those in `options`."""
    if not 0 <= rank < world_size:
        raise ConfigError(f"rank {rank} is outside 0 to {world_size - 1}")
    bound, option = (sampler, "sampler") if batch_sampler is None else (batch_sampler, "batch_sampler")
    if sampler is not None and batch_sampler is not None:
        raise ConfigError("give `sampler` or `batch_sampler`, not both; BatchSampler takes a sampler as an argument")
    if data.length is None and (bound is not None or options.shuffle):
        raise ConfigError(
            f"an iterable dataset has no indices, so it takes no {'shuffle' if bound is None else option}; "
            "give the dataset __len__ and __getitem__, or shuffle inside it"
        )
    if bound is None:
        chosen = data.sampler or (RandomSampler() if options.shuffle else SequentialSampler())
    elif data.sampler is not None:
        raise ConfigError(
            f"a Mix has its own order, so it takes no {option}; use `shuffle`, or Concat with the sampler"
        )
    elif options.shuffle:
        raise ConfigError(f"shuffle=True conflicts with `{option}`, which decides the order; set shuffle=False")
    else:
        offered = dict.fromkeys(DATASETS, range(data.length or 0) if data.dataset is None else data.dataset)
        places = {**dict.fromkeys(RANKS, rank), **dict.fromkeys(WORLD_SIZES, world_size)}
        chosen = _fit(Sampler.build(bound, {**offered, **places}), options, batch_sampler is not None, world_size)
    setting = Setting(data, data.length or 0, options.seed, rank, world_size, options.shuffle)
    return Schedule(
        chosen, setting, Dealing(options.batch_size or 1, rank, world_size, options.tail, options.drop_last)
    )


def _fit(sampler: Sampler, options: LoaderOptions, as_batches: bool, world_size: int) -> Sampler:
    """Settle who makes the batches, and of what size."""
    sampler = copy.copy(sampler)
    if isinstance(sampler, UserSampler):
        sampler.batches = as_batches
    if not sampler.batches:
        if as_batches:
            raise ConfigError(f"{sampler.name} yields indices, not batches; give it as `sampler`")
        return sampler
    if isinstance(sampler, Batching):
        sampler.batch_size = sampler.batch_size or options.batch_size or 1
    if options.batch_size not in (1, getattr(sampler, "batch_size", 1)):
        raise ConfigError(
            f"batch_size={options.batch_size} conflicts with {sampler.name}, which makes the batches; set batch_size=1"
        )
    if options.drop_last and world_size == 1 and not isinstance(sampler, Dealt):
        raise ConfigError(
            f"drop_last=True only drops the batches of {sampler.name} that do not divide among several ranks; "
            "to drop a short batch, set it on the batch sampler"
        )
    return sampler
