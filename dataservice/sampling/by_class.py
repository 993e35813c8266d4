"""Samplers that draw by class. The labels come from the dataset's index, so no sample is read."""

import functools
from collections.abc import Callable, Sequence
from typing import Annotated

import numpy as np
from pydantic import Field, Strict

from dataservice import hashing
from dataservice.hashing import Indices
from dataservice.sampling.arguments import Count, Flag, Integers, Seed, Size, checked
from dataservice.sampling.base import Sampler
from dataservice.sampling.order import HELD, Order, Setting
from dataservice.sampling.permutation import Passes, permute_each
from dataservice_client.errors import ConfigError, LimitExceeded
from dataservice_client.wire import Array

Column = Annotated[str, Strict(), Field(max_length=1024)]


class Classes:
    """Samples grouped by label, in the labels' sorted order."""

    def __init__(self, labels: Array) -> None:
        try:
            self.sizes: Indices = np.unique(labels, return_counts=True)[1]
        except TypeError:
            raise ConfigError("the labels mix types, or some are missing; every sample needs one class") from None
        self._labels = labels

    @functools.cached_property
    def rows(self) -> Indices:
        """The samples, class after class."""
        return np.argsort(self._labels, kind="stable")

    @functools.cached_property
    def starts(self) -> Indices:
        return np.cumsum(self.sizes) - self.sizes

    def draw(self, key: int, classes: Indices, counts: Indices) -> Indices:
        """Return draw number `counts` of each class. A class repeats no sample until it has given them all."""
        sizes = self.sizes[classes]
        passes, places = np.divmod(counts, sizes)
        keys = hashing.derive(hashing.derive(key, classes), passes)
        return self.rows.take(self.starts[classes] + permute_each(keys, sizes, places))


def one_class_each(labels: Array | None, length: int, who: str, column: str) -> Array:
    """Return the labels if there is exactly one for each sample."""
    if labels is None:
        raise ConfigError(f"{who} needs each sample's class, but the dataset's index has no column {column!r}")
    if labels.shape != (length,):
        raise ConfigError(
            f"{who} needs one class for each of {length} samples, but the labels have shape {labels.shape}"
        )
    return labels


class ByClass(Sampler):
    class_column: str
    labels: Sequence[int] | None

    def own_size(self) -> int | None:
        return None if self.labels is None else len(self.labels)

    def classes(self, below: Order, setting: Setting) -> Callable[[int], Classes]:
        """Return each epoch's grouping of the positions in `below`."""
        found = setting.data.labels(self.class_column) if self.labels is None else np.asarray(self.labels)
        labels = one_class_each(found, setting.data.length or 0, self.name, self.class_column)
        if below.length > (most := HELD + len(labels)):
            raise LimitExceeded(f"{self.name} would group {below.length} indices of its child; the limit is {most}")
        grouped = functools.lru_cache(2)(lambda epoch: Classes(labels[below.at(epoch, np.arange(below.length))]))
        return lambda epoch: grouped(0 if below.fixed else epoch)


class PKSampler(ByClass):
    """`num_val` random samples of every class, class by class, cut to `num_samples` (0 or null: no limit).

    A batch of P × `num_val` then holds P classes. `shuffle` gives the classes a new order each epoch. A sample repeats
    only if its class is smaller than `num_val`. The classes are the dataset's `class_column`, or else `labels`, one
    for each sample. `num_class` must stay null. `seed` replaces the loader's.
    """

    @checked
    def __init__(
        self,
        num_val: Size,
        num_class: int | None = None,
        shuffle: Flag = False,
        class_column: Column = "label",
        num_samples: Count | None = None,
        *,
        labels: Integers | None = None,
        seed: Seed | None = None,
        child: Sampler | None = None,
    ) -> None:
        if num_class is not None:
            raise ConfigError("PKSampler takes no num_class; for P classes a batch, set batch_size to P × num_val")
        super().__init__(num_samples, child)
        self.num_val, self.shuffle, self.class_column, self.labels = num_val, shuffle, class_column, labels

    def pick(self, below: Order, setting: Setting, key: int) -> Order:
        grouped = self.classes(below, setting)
        turns = functools.lru_cache(2)(lambda epoch, count: Passes(hashing.key(key, epoch, "classes"), count))

        def at(epoch: int, positions: Indices) -> Indices:
            classes = grouped(epoch)
            slots, counts = np.divmod(positions, self.num_val)
            # A random child may bring fewer classes than in epoch 0, which set the length: then they come round again.
            count = len(classes.sizes)
            chosen = turns(epoch, count).at(slots) if self.shuffle else slots % count
            return classes.draw(hashing.key(key, epoch), chosen, slots // count * self.num_val + counts)

        length = len(grouped(0).sizes) * self.num_val
        return Order(min(length, self.num_samples or length), at)


class ClassBalancedSampler(ByClass):
    """Every class equally often: each run of as many samples as there are classes holds one of each, in random order.

    A class repeats no sample until it has given them all. `num_samples` is the epoch's length (0 or null: the
    dataset's). The classes are the dataset's `class_column`, or else `labels`, one for each sample. `seed` replaces
    the loader's.
    """

    shuffle = True

    @checked
    def __init__(
        self,
        num_samples: Count | None = None,
        class_column: Column = "label",
        *,
        labels: Integers | None = None,
        seed: Seed | None = None,
        child: Sampler | None = None,
    ) -> None:
        super().__init__(num_samples, child)
        self.class_column, self.labels = class_column, labels

    def pick(self, below: Order, setting: Setting, key: int) -> Order:
        grouped, length = self.classes(below, setting), self.num_samples or below.length
        if length and not len(grouped(0).sizes):
            raise ConfigError(f"ClassBalancedSampler cannot draw {length} samples from none")

        def at(epoch: int, positions: Indices) -> Indices:
            classes = grouped(epoch)
            count = len(classes.sizes)
            chosen = Passes(hashing.key(key, epoch, "classes"), count).at(positions)
            return classes.draw(hashing.key(key, epoch), chosen, positions // count)

        return Order(length, at)
