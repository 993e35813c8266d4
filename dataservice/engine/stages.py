"""The stages that rows pass through: fused geometry a batch at a time, and everything else a sample at a time."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, Protocol, cast

import numpy as np

from dataservice import limits
from dataservice.engine.operations import Operation
from dataservice.engine.rows import Rows
from dataservice.hashing import Draws, Indices, Keys, derive
from dataservice.imaging import Encoded, Window
from dataservice.transforms.base import Finishing, image_of, raw_image_of, with_image
from dataservice.transforms.fused import Fused, Geometric, Plan, fuse
from dataservice.transforms.tensor import PILToTensor
from dataservice_client.errors import ConfigError, LimitExceeded
from dataservice_client.finish import Allocate, Step, finish, image_key
from dataservice_client.wire import Array

_FEW = 8
Decode = Callable[[int, Any, Window | None], Any]
"""Takes an index and a sample, and returns the sample with its image decoded, at least within the window."""


class Stage(Protocol):
    def run(self, rows: Rows, decode: Decode) -> Rows: ...


def finishing_steps(operations: Sequence[Operation], shape: tuple[int, ...], keys: Keys) -> list[Step]:
    steps = []
    for each in operations:
        transform = cast(Finishing, each.transform)
        steps.append(transform.step(shape, keys if transform.deterministic else derive(keys, each.key)))
    return steps


class SampleStage:
    """Takes each sample through several operations while it is still in the CPU's cache."""

    def __init__(self, operations: Sequence[Operation]) -> None:
        self._operations = operations
        self._users = any(each.transform.runs_user_code for each in operations)

    def run(self, rows: Rows, decode: Decode) -> Rows:
        calls = [(each.transform, derive(rows.keys, each.key).tolist()) for each in self._operations]

        def apply(row: int, index: int, sample: Any) -> Any:
            sample = decode(index, sample, None)
            for transform, keys in calls:
                sample = transform(sample, Draws(keys[row]))
            return sample

        return rows.map(apply, users=self._users)


class FinishStage:
    """Finishes images on the server, by the client's code, because another step follows."""

    def __init__(self, operations: Sequence[Operation]) -> None:
        self._operations = operations

    def run(self, rows: Rows, decode: Decode) -> Rows:
        def apply(row: int, index: int, sample: Any) -> Any:
            sample = decode(index, sample, None)
            images = image_of(sample)[None]
            steps = finishing_steps(self._operations, images.shape, rows.keys[row : row + 1])
            return with_image(sample, finish(images, steps)[0])

        return rows.map(apply)


class FusedStage:
    """Crops, resizes, flips and lays out each image in one pass."""

    def __init__(self, fused: Fused, keys: Sequence[int]) -> None:
        self._fused, self._keys = fused, np.array(keys, np.uint64)[:, None]

    def plan(self, sizes: Indices, rows: Rows) -> Plan:
        try:
            plan = self._fused.plan(sizes, list(derive(rows.keys, self._keys)))
        except (ConfigError, LimitExceeded) as error:
            raise rows.blame(error) from None
        shapes = [plan.shape(0, 1)] if plan.uniform else [plan.shape(row, 1) for row in range(len(rows))]
        pixels = sum(shape[0] * shape[1] * shape[2] for shape in shapes) * len(rows) // len(shapes)
        limits.check("the batch size in bytes", 3 * pixels, limits.BATCH_BYTES)
        return plan

    def run(self, rows: Rows, decode: Decode) -> Rows:
        return self.stack(rows, decode, None)[0]

    def stack(self, rows: Rows, decode: Decode, allocate: Allocate | None) -> tuple[Rows, Array | None]:
        """Also return the images as one array from `allocate`, if they are all alike."""
        forms: list[tuple[int, ...]] = []

        def measure(row: int, index: int, sample: Any) -> Any:
            image = raw_image_of(sample)
            if isinstance(image, Encoded):
                forms.append((*image.size(), 3, True))
                return sample
            array = image_of(sample)
            forms.append((*(*array.shape, 0)[:3], array.dtype == np.uint8))
            return sample if array is image else with_image(sample, array)

        rows = rows.map(measure)
        if not len(rows):
            return rows, None
        table = np.array(forms, np.int64)
        plan = self.plan(np.ascontiguousarray(table[:, :2]), rows)
        channels = int(table[0, 2])
        alike = plan.uniform and (table[:, 2:] == (channels, 1)).all()
        out = allocate((len(rows), *plan.shape(0, channels)), np.uint8) if allocate and alike else None

        def render(row: int, index: int, sample: Any) -> Any:
            pixels = raw_image_of(sample)
            if isinstance(pixels, Encoded):
                pixels = raw_image_of(decode(index, sample, plan.window(row)))
            sample = with_image(sample, plan.render(row, pixels, None if out is None else out[row]))
            return plan.follow(row, sample) if type(sample) is dict else sample

        done = rows.map(render)
        return done, out if done is rows else None


def _family(operation: Operation) -> type:
    if isinstance(operation.transform, Geometric | PILToTensor):
        return FusedStage
    return FinishStage if isinstance(operation.transform, Finishing) else SampleStage


def compile_stages(operations: Sequence[Operation]) -> list[Stage]:
    stages: list[Stage] = []
    for family, members in itertools.groupby(operations, _family):
        run = list(members)
        if family is not FusedStage:
            stages.append(family(run))
            continue
        geometry = [each for each in run if isinstance(each.transform, Geometric)]
        keys = (each.key for each in geometry)
        for fused in fuse([cast(Geometric, each.transform) for each in geometry], len(geometry) < len(run)):
            stages.append(FusedStage(fused, list(itertools.islice(keys, len(fused.steps)))))
    return stages


def run_stages(stages: Sequence[Stage], rows: Rows, decode: Decode) -> Rows:
    """Large images go through a few at a time, so that a whole batch of them is never held before it is cropped."""
    if len(stages) > 1 and len(rows) > _FEW and isinstance(stages[0], SampleStage) and _is_large(rows.samples[0]):
        groups = np.arange(len(rows)) // _FEW
        parts = (run_stages(stages, rows.select(groups == group), decode) for group in range(groups[-1] + 1))
        return functools.reduce(Rows.joined, parts)
    for stage in stages:
        rows = stage.run(rows, decode) if len(rows) else rows
    return rows


def _is_large(sample: Any) -> bool:
    image = sample.get(image_key(sample)) if type(sample) is dict else None
    return len(image.data) > 1 << 19 if isinstance(image, Encoded) else getattr(image, "nbytes", 0) > 4 << 20
