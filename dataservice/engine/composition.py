"""Datasets made of other datasets."""

import bisect
import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from dataservice import limits
from dataservice.config import live
from dataservice.config.context import Context
from dataservice.hashing import Indices, digest
from dataservice.sampling.arguments import Count, Flag, Integers, Seed, Weights, as_integers
from dataservice.sampling.by_class import Column, one_class_each
from dataservice.sampling.mixing import MixSampler
from dataservice.sampling.order import LONGEST, slots_by_number
from dataservice.sampling.permutation import Passes
from dataservice.sampling.splitting import part_sizes, split_key, stratified
from dataservice.sources.base import Source
from dataservice.sources.index import Index
from dataservice_client.errors import ConfigError
from dataservice_client.wire import Array

_MOST_DATASETS = 1024
_PARTS = {"train": 0, "valid": 1, "val": 1, "validation": 1, "test": 2}

Datasets = Annotated[list[Source], Field(min_length=1, max_length=_MOST_DATASETS)]
Columns = dict[str, Array]


def _layout(columns: Columns | None) -> Any:
    return columns and [(name, column.dtype, column.shape[1:]) for name, column in columns.items()]


class Composed(Source):
    """Hands each request on to the datasets that hold the samples. A subclass says where those lie."""

    def __init__(self, datasets: Sequence[Source], *recipe: Any) -> None:
        name = type(self).__name__
        self.datasets = list(datasets)
        self.leaves: int = sum(one.leaves if isinstance(one, Composed) else 1 for one in datasets)
        limits.check(f"the number of datasets in a {name}", self.leaves, _MOST_DATASETS)
        if any(isinstance(one, Mix) for one in datasets):
            raise ConfigError(f"{name} would lose the weights of the Mix inside it; make Mix the outermost dataset")
        steps = [[bound.identity() for bound in one.defaults().get("transforms", ())] for one in datasets]
        if any(live.portable(each) != live.portable(steps[0]) for each in steps):
            raise ConfigError(
                f"{name}: the datasets bring different transforms; give them the same, or use the loader's"
            )
        self.fingerprint = digest([one.fingerprint for one in datasets], recipe)
        self.version = digest([one.version for one in datasets], recipe)
        self.classes = datasets[0].classes if all(one.classes == datasets[0].classes for one in datasets) else None
        self.deterministic = all(one.deterministic for one in datasets)
        self.decodes = any(one.decodes for one in datasets)
        self.runs_user_code = any(one.runs_user_code for one in datasets)

    def find(self, index: int) -> tuple[Source, int]:
        """Return a sample's dataset and its index there."""
        raise NotImplementedError

    def route(self, indices: Indices) -> Iterator[tuple[Source, Indices, Indices]]:
        """Yield each dataset that holds some of `indices`, with their places in `indices` and their indices there."""
        raise NotImplementedError

    def whole_column(self, read: Callable[[Source], Array | None]) -> Array | None:
        """Return one value for each sample, given how to get such values from a dataset."""
        raise NotImplementedError

    def labels(self, column: str = "label") -> Array | None:
        return self.whole_column(lambda dataset: dataset.labels(column))

    def lengths(self) -> Array | None:
        return self.whole_column(lambda dataset: dataset.lengths() if hasattr(dataset, "lengths") else None)

    def read_together(self, indices: list[int]) -> list[Any] | None:
        """Read through a user's `__getitems__`, if the samples all lie in one dataset."""
        (dataset, _, rows), *others = self.route(np.array(indices))
        return dataset.read_together(rows.tolist()) if not others and hasattr(dataset, "read_together") else None

    def read(self, index: int) -> Any:
        dataset, row = self.find(index)
        return dataset.read(row)

    def locate(self, index: int) -> str | None:
        dataset, row = self.find(index)
        return dataset.locate(row)

    def prefetch(self, indices: Indices) -> None:
        for dataset, _, rows in self.route(indices):
            dataset.prefetch(rows)

    def read_columns(self, indices: Indices) -> Columns | None:
        return self._gather(indices, lambda dataset, rows: dataset.read_columns(rows))

    def index_columns(self, indices: Indices) -> Columns | None:
        return self._gather(indices, lambda dataset, rows: dataset.index_columns(rows)) if self._indexed else None

    def defaults(self) -> dict[str, Any]:
        first, *others = (one.defaults() for one in self.datasets)
        kinds = [getattr(fn := each.get("collate_fn"), "__qualname__", type(fn)) for each in (first, *others)]
        return {name: value for name, value in first.items() if name != "collate_fn" or len(set(kinds)) == 1}

    @cached_property
    def _indexed(self) -> bool:
        """Whether all the indexes hold the same fields. The engine asks about one sample, and relies on it for all."""
        layouts = [_layout(one.index_columns(np.zeros(1, np.int64))) for one in self.datasets if len(one)]
        return all(layout is not None and layout == layouts[0] for layout in layouts)

    def _gather(self, indices: Indices, read: Callable[[Source, Indices], Columns | None]) -> Columns | None:
        joined: Columns | None = None
        for dataset, slots, rows in self.route(indices):
            columns = read(dataset, rows)
            if columns is None or len(rows) == len(indices):
                return columns
            if joined is None:
                joined = {name: np.empty((len(indices), *part.shape[1:]), part.dtype) for name, part in columns.items()}
            elif _layout(columns) != _layout(joined):
                return None
            for name, part in columns.items():
                joined[name][slots] = part
        return joined


class Concat(Composed):
    """`datasets`, one after another. Each is a spec, or the name of another dataset.

    Labels stay as they are, so the datasets should number their classes alike.
    """

    def __init__(self, datasets: Datasets) -> None:
        super().__init__(datasets, "Concat")
        self._starts = [0, *itertools.accumulate(map(len, datasets))]
        limits.check("the number of samples", self._starts[-1], LONGEST)

    def __len__(self) -> int:
        return self._starts[-1]

    def find(self, index: int) -> tuple[Source, int]:
        number = bisect.bisect_right(self._starts, index) - 1
        return self.datasets[number], index - self._starts[number]

    def route(self, indices: Indices) -> Iterator[tuple[Source, Indices, Indices]]:
        for number, slots in slots_by_number(np.searchsorted(self._starts, indices, "right") - 1):
            yield self.datasets[number], slots, indices[slots] - self._starts[number]

    def whole_column(self, read: Callable[[Source], Array | None]) -> Array | None:
        found = [read(one) for one in self.datasets if len(one)]
        parts = [part for part in found if part is not None]
        kinds = {(part.dtype.kind in "biuf", part.shape[1:]) for part in parts}
        return np.concatenate(parts) if len(parts) == len(found) and len(kinds) == 1 else None


class Mix(Concat):
    """`datasets` interleaved: every stretch of the stream holds them in the ratio of `weights` (default: equal).

    An epoch has `num_samples` rows (default: the summed lengths). Each dataset repeats as needed, and runs on where the
    last epoch left it. The loader's `shuffle` permutes within each dataset; a sampler is refused.
    """

    def __init__(self, datasets: Datasets, weights: Weights | None = None, num_samples: Count | None = None) -> None:
        super().__init__(datasets)
        self._weights = [1.0] * len(datasets) if weights is None else [float(weight) for weight in weights]
        self._num_samples = num_samples or len(self)
        if len(self._weights) != len(datasets):
            raise ConfigError(f"Mix has {len(self._weights)} weights for {len(datasets)} datasets")
        for number, (dataset, weight) in enumerate(zip(datasets, self._weights, strict=True)):
            if weight and not len(dataset):
                raise ConfigError(f"Mix: dataset {number} is empty, so its weight must be 0, not {weight:g}")

    def defaults(self) -> dict[str, Any]:
        sampler = MixSampler([len(one) for one in self.datasets], self._weights, self._num_samples)
        return {**super().defaults(), "sampler": sampler}


class Selection(Composed):
    """Some samples of one dataset."""

    def rows(self, indices: Indices) -> Indices:
        """Return the samples' indices in the dataset."""
        raise NotImplementedError

    def find(self, index: int) -> tuple[Source, int]:
        return self.datasets[0], self.rows(np.array([index])).item()

    def route(self, indices: Indices) -> Iterator[tuple[Source, Indices, Indices]]:
        yield self.datasets[0], np.arange(len(indices)), self.rows(indices)

    def whole_column(self, read: Callable[[Source], Array | None]) -> Array | None:
        values = read(self.datasets[0])
        return None if values is None else values[self.rows(np.arange(len(self)))]


class Subset(Selection):
    """The samples of `dataset` (a spec, or the name of another dataset) at `indices`, in that order."""

    def __init__(self, dataset: Source, indices: Integers) -> None:
        self._indices, length = as_integers(indices), len(dataset)
        if len(bad := self._indices[(self._indices < 0) | (self._indices >= length)]):
            raise ConfigError(f"Subset: the index {bad[0]} is outside 0 to {length - 1}")
        super().__init__([dataset], "Subset", self._indices)

    def __len__(self) -> int:
        return len(self._indices)

    def rows(self, indices: Indices) -> Indices:
        return self._indices.take(indices)


class Split(Selection):
    """One `part` of `dataset` (a spec, or the name of another dataset), cut at random in the given `ratios`.

    `part` counts from 0; "train", "valid" and "test" mean 0, 1 and 2. Parts with the same other arguments are disjoint
    and complete, on any machine, for as long as the dataset keeps its samples. `stratify` keeps the classes' shares in
    each part: true for the column `label`, or a column's name. With `shuffle` false, the parts are consecutive ranges.
    """

    def __init__(
        self,
        dataset: Source,
        ratios: Weights,
        part: Count | Literal["train", "valid", "val", "validation", "test"],
        seed: Seed = 0,
        stratify: Flag | Column = False,
        shuffle: Flag = True,
        *,
        context: Context,
    ) -> None:
        limits.check("the number of ratios", len(ratios), _MOST_DATASETS)
        number = _PARTS[part] if isinstance(part, str) else part
        if number >= len(ratios):
            raise ConfigError(f"Split: part {part!r} needs {number + 1} ratios, but there are {len(ratios)}")
        if stratify and not shuffle:
            raise ConfigError("Split: consecutive ranges cannot be stratified; leave out shuffle or stratify")
        sizes = part_sizes(len(dataset), ratios)
        self._start, self._length, self._seed = sum(sizes[:number]), sizes[number], seed if shuffle else None
        self._index: Index | None = None
        self._recent: dict[int, int] = {}
        recipe: list[Any] = ["Split", sizes, number, self._seed]
        if stratify:
            column = "label" if stratify is True else stratify
            labels = one_class_each(dataset.labels(column), len(dataset), "a stratified Split", column)
            rows = stratified(split_key(seed), labels, sizes, number)
            family = [*recipe, dataset.fingerprint, column]
            recipe.append(digest(rows))
            self._index = Index.ensure(context, family, digest(recipe), lambda writer: writer.add("rows", rows))
        super().__init__([dataset], *recipe)

    def __getstate__(self) -> dict[str, Any]:
        return {**{name: value for name, value in vars(self).items() if name != "_passes"}, "_recent": {}}

    def __len__(self) -> int:
        return self._length

    def rows(self, indices: Indices) -> Indices:
        if self._index is not None:
            return self._index["rows"].take(indices)
        return indices + self._start if self._seed is None else self._passes.first(indices + self._start)

    def prefetch(self, indices: Indices) -> None:
        # Permuting one index costs as much as permuting a batch, so keep these for the reads that follow.
        rows = self.rows(indices)
        if len(self._recent) > 1 << 14:
            self._recent.clear()
        self._recent.update(zip(indices.tolist(), rows.tolist(), strict=True))
        self.datasets[0].prefetch(rows)

    def find(self, index: int) -> tuple[Source, int]:
        row = self._recent.get(index)
        return super().find(index) if row is None else (self.datasets[0], row)

    @cached_property
    def _passes(self) -> Passes:
        return Passes(split_key(self._seed or 0), len(self.datasets[0]))
