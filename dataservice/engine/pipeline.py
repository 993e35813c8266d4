"""Turns an explicit list of rows into a batch. It runs the same in a worker and in the calling process."""

import copy
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from dataservice.config.registry import create
from dataservice.engine import operations
from dataservice.engine.cache_file import CacheFile
from dataservice.engine.loading import Loading
from dataservice.engine.recipe import Recipe
from dataservice.engine.rows import Rows
from dataservice.engine.stages import FusedStage, SampleStage, compile_stages, finishing_steps, run_stages
from dataservice.hashing import Draws, derive, key
from dataservice.seeding import seed_globals
from dataservice.sources.base import Source
from dataservice.sources.user import UserSource
from dataservice.transforms.base import BatchTransform, Collate, raw_image_of, with_image
from dataservice.transforms.collate import DefaultCollate
from dataservice.transforms.fused import fuse
from dataservice.transforms.user import UserCollate, checked_callable, own
from dataservice_client.errors import CollateError, ConfigError, DataServiceError, DatasetChanged, DecodeError
from dataservice_client.finish import Allocate, Step, finish
from dataservice_client.wire import Array

_COLLATE = key("collate")
_ANNOTATIONS = frozenset(("boxes", "polygons", "mask", "masks"))


@dataclass
class Batch:
    value: Any
    steps: list[Step]
    """What is left for the client to do."""
    rows: Rows


@contextmanager
def _blaming(what: str, rows: Rows) -> Iterator[None]:
    try:
        yield
    except DataServiceError:
        raise
    except (Exception, SystemExit) as error:  # User code may raise anything.
        message = f"{what} failed on the samples {rows.indices[:16].tolist()}: {type(error).__name__}: {error}"
        raise CollateError(message, dataset=rows.faults.dataset, traceback=traceback.format_exc()) from error


class Pipeline:
    def __init__(self, recipe: Recipe, source: Source, cache: CacheFile, counts: Counter[str]) -> None:
        defaults = source.defaults()
        self.operations = operations.build([*defaults.get("transforms", []), *recipe.bound("transforms")])
        self.context = recipe.contexts["transforms"]
        if recipe.options.pack:
            from dataservice.engine.packing import Packed

            transforms, identity = [each.transform for each in self.operations], operations.identity(self.operations)
            source, self.operations = Packed(source, transforms, identity, recipe.options.pack, self.context), []
        self.source, self._defer, self._batched = source, recipe.defer, recipe.options.batch_size is not None
        self.collate: Collate = self._choose_collate(recipe, defaults)
        made = [create("batch_transform", bound) for bound in recipe.bound("batch_transforms")]
        for transform, bound in zip(made, recipe.bound("batch_transforms"), strict=True):
            if not isinstance(transform, BatchTransform):
                checked_callable(transform, bound)
        if made and not self._batched:
            raise ConfigError("batch_transforms need batches, but batch_size is null")
        self._batch_transforms = list(zip(made, operations.keys_of(made), strict=True))

        arranged = operations.arrange(self.operations)
        prefix = operations.cached_prefix(source, arranged)
        rest = arranged[len(prefix or []) :]
        self._tail = operations.finishing_tail(rest) if self._batched and self.collate.stacks_images else []
        self.collate.lazily = not made and (recipe.defer or not self._tail)
        self.loading = Loading(source, prefix, cache, counts)
        self._stages = compile_stages(rest[: len(rest) - len(self._tail)])
        self._plain = self._batched and type(self.collate) is DefaultCollate
        self.splits_by_rows = self._plain and not made and prefix is not None
        """Whether replicas should each make the rows that they cache, rather than whole steps."""
        # With no step left, cached images are still gathered by one pass that only copies.
        first = self._stages[0] if self._stages else None if prefix is None else FusedStage(fuse([])[0], [])
        self._fused = first if isinstance(first, FusedStage) and len(self._stages) <= 1 else None

    @staticmethod
    def _choose_collate(recipe: Recipe, defaults: dict[str, Any]) -> Collate:
        chosen = defaults.get("collate_fn") or DefaultCollate()
        for bound in recipe.bound("collate_fn"):
            chosen = checked_callable(create("collate_fn", bound), bound)
        return copy.copy(chosen) if isinstance(chosen, Collate) else UserCollate(chosen)

    def run(self, rows: Rows, allocate: Allocate, *, loaded: bool = False) -> Batch | None:
        """Return None if every row was skipped. `loaded` says that the rows already hold their samples."""
        value = None if loaded else self._run_columns(rows, allocate)
        if value is None:
            rows = rows if loaded else self.loading.load(rows)
            rows, images = self._transform(rows, allocate)
            if not len(rows):
                return None
            value = self._collate(rows, images)
        steps = finishing_steps(self._tail, _shape(value), rows.keys) if self._tail else []
        for transform, label in self._batch_transforms:
            draws = Draws(int(derive(rows.keys[:1], label)[0]))
            if isinstance(transform, BatchTransform):
                steps.append(transform.step(value, draws))
                continue
            value, steps = own(finish(value, steps)), []
            seed_globals(draws.key())
            with _blaming("a batch transform", rows):
                value = transform(value)
        if steps and not self._defer:
            value, steps = finish(value, steps), []
        return Batch(value, steps, rows)

    def _run_columns(self, rows: Rows, allocate: Allocate) -> Any:
        """Make the batch with no Python for each sample, if the source, the cache and the steps allow it."""
        if not self._plain or (self._stages and not self._fused):
            return None
        try:
            found = self.loading.columns(rows.indices)
        except (DecodeError, DatasetChanged):  # Reading them one by one finds the sample to blame.
            return None
        if found is None:
            return None
        columns, images = found
        if self._fused:
            if images is None or (self._stages and _ANNOTATIONS & columns.keys()):
                return None
            buffer, starts, shapes = images
            plan = self._fused.plan(np.ascontiguousarray(shapes[:, :2]), rows)
            if not plan.uniform:
                return None
            channels = int(shapes[0, 2])
            columns["image"] = out = allocate((len(rows), *plan.shape(0, channels)), np.uint8)
            plan.render_many(buffer, starts, channels, out)
        self.loading.count_hits(len(rows))
        return columns

    def _transform(self, rows: Rows, allocate: Allocate) -> tuple[Rows, Array | None]:
        """Also return the images, if the last stage has stacked them in the slot."""
        decode = self.loading.decode
        stages = self._stages or ([SampleStage([])] if self.loading.needs_decoding else [])
        if self._plain and stages and isinstance(stages[0], FusedStage) and isinstance(stages[-1], FusedStage):
            return stages[-1].stack(run_stages(stages[:-1], rows, decode), decode, allocate)
        return run_stages(stages, rows, decode), None

    def _collate(self, rows: Rows, images: Array | None) -> Any:
        samples, indices = rows.samples, rows.indices.tolist()
        if images is not None:  # Already stacked, in the slot.
            return with_image(self.collate([with_image(sample, 0) for sample in samples], indices), images)
        collate: Callable[..., Any] = self.collate
        if not isinstance(collate, UserCollate):
            return collate(samples, indices) if self._batched else samples[0]
        if not isinstance(self.source, UserSource) or self.source.deterministic:
            samples = [own(sample) for sample in samples]
        seed_globals(int(derive(rows.keys[:1], _COLLATE)[0]))
        with _blaming("collate_fn", rows):
            return collate(samples if self._batched else samples[0])


def _shape(batch: Any) -> tuple[int, ...]:
    images = raw_image_of(batch)
    if not hasattr(images, "shape"):
        raise ConfigError(f"an image step needs images, but the batch holds a {type(images).__name__} in their place")
    return tuple(images.shape)
