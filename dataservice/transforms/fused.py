"""Runs a chain of crops, flips, padding and resizing as one pass from the source image into the batch."""

import functools
import math
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import numpy as np

from dataservice import limits
from dataservice.hashing import Draws, Indices, Keys
from dataservice.transforms import annotations, any_dtype
from dataservice.transforms.base import Transform, image_of, with_image
from dataservice.transforms.view import NEAREST, NO_FILTER, Axis, Layout, first_row, reach
from dataservice_client.errors import ConfigError, LimitExceeded
from dataservice_client.wire import Array, Bytes

_START = np.zeros(1, np.int64)


class Geometric(Transform):
    """An operation that only says where pixels go, so that a run of them needs one pass over the pixels."""

    resamples = False
    pads = False
    """Whether it may call `View.surround`, which a view allows once."""

    def place(self, layout: Layout, keys: Keys) -> None:
        """Do the operation on the coordinates of a batch."""
        raise NotImplementedError

    def __call__(self, sample: Any, draws: Draws) -> Any:
        pixels = image_of(sample)
        plan = Fused([self]).plan(np.array([pixels.shape[:2]]), [np.array([draws.key()], np.uint64)])
        return with_image(plan.follow(0, sample), plan.render(0, pixels))


class Fused:
    """The steps of one pass: at most one that resizes, and on each side of it at most one that pads."""

    def __init__(self, steps: Sequence[Geometric], channels_first: bool = False) -> None:
        self.steps, self.channels_first = steps, channels_first

    def plan(self, sizes: Indices, keys: Sequence[Keys]) -> "Plan":
        """Place the steps on images of `sizes` (B×2: height, width), with B keys for each step.

        An error about one image has its `row` in the details.
        """
        layout = Layout(np.array(sizes.T, np.int64, order="C"))
        if layout.sizes.min(initial=1) < 1:
            row = first_row(layout.sizes < 1)
            raise ConfigError("the image is empty: its size is {}×{}".format(*sizes[row]), row=row)
        for step, own in zip(self.steps, keys, strict=True):
            step.place(layout, own)
        _check_limits(layout)
        return Plan(layout, self.channels_first)


def fuse(steps: Sequence[Geometric], channels_first: bool = False) -> list[Fused]:
    """Cut a run of steps into the fewest passes. With no steps, the one pass copies."""
    runs: list[list[Geometric]] = [[]]
    resampled = padded = False
    for step in steps:
        if (step.resamples and resampled) or (step.pads and padded):
            runs.append([])
            resampled = False
        runs[-1].append(step)
        resampled, padded = resampled or step.resamples, step.pads or (padded and not step.resamples)
    return [Fused(run, channels_first and run is runs[-1]) for run in runs]


def _working_pixels(layout: Layout) -> Array:
    """Resizing holds the old height at the old and the new width, and works on 64 rows and columns at a time."""
    before, after = np.maximum(layout.before.size, 64.0), layout.view.size
    pixels: Array = before[0] * np.maximum(before[1], after[1]) * (layout.filter != NO_FILTER)
    return pixels


def _check_limits(layout: Layout) -> None:
    if all(view.table.max(initial=0) <= limits.OUTPUT_SIDE for view in {layout.before, layout.view}):
        return
    after, allowed = layout.view.size, np.maximum(layout.sizes, limits.OUTPUT_SIDE)
    for what, values, limit in (
        ("a side of the transformed image", np.where(after > allowed, after, 0).max(0), limits.OUTPUT_SIDE),
        ("a side of the resized image", layout.resized.max(0), limits.IMAGE_PIXELS),
        ("the pixel count of the transformed image", after.prod(0, np.float64), limits.IMAGE_PIXELS),
        ("the pixel count needed for resizing", _working_pixels(layout), limits.IMAGE_PIXELS),
    ):
        if values.max() > limit:
            row = first_row(values > limit)
            raise LimitExceeded(f"{what} is {int(values[row])}; the limit is {limit}", row=row)


class Plan:
    """Where each pixel of each row of a batch comes from."""

    def __init__(self, layout: Layout, channels_first: bool, *, for_masks: bool = False) -> None:
        self._layout, self._channels_first = layout, channels_first
        self._filter = min(layout.filter, NEAREST) if for_masks else layout.filter
        self._fills = ((0,), (0,)) if for_masks else (layout.before.fill, layout.view.fill)

    @functools.cached_property
    def uniform(self) -> bool:
        """Whether all rows have one output size."""
        size = self._layout.view.size
        return bool((size == size[:, :1]).all())

    def shape(self, row: int, channels: int) -> tuple[int, ...]:
        """Return the shape of a row's output. `channels` is 0 for an H×W image."""
        height, width = self._layout.view.size[:, row].tolist()
        if self._channels_first:
            return channels or 1, height, width
        return (height, width, channels) if channels else (height, width)

    def window(self, row: int) -> tuple[int, int, int, int]:
        """Return the top, left, bottom and right of the only source pixels that a row's output depends on."""
        layout, ranges = self._layout, []
        for index, axis in enumerate(layout.before.axes(row)):
            if layout.filter:
                after = layout.view.axes(row)[index]
                low, high = reach(after, layout.view.border)
                scale = axis.size / int(layout.resized[index, row])
                margin = max(layout.filter - 1, 1) * max(scale, 1) + 1
                low = max(math.floor((after.start + low) * scale - margin), 0)
                high = min(math.ceil((after.start + high) * scale + margin), axis.size)
                axis = axis._replace(offset=axis.offset + axis.step * low, size=high - low)
            ranges.append([axis.start + end for end in reach(axis, layout.before.border)])
        (top, bottom), (left, right) = ranges
        return top, left, bottom, right

    def render(self, row: int, pixels: Array, out: Array | None = None) -> Array:
        """Return a row's output, made from its H×W×C or H×W `pixels`, in `out` if that is given."""
        planned = tuple(self._layout.sizes[:, row].tolist())
        if pixels.shape[:2] != planned or pixels.ndim > 3 or not pixels.size or pixels.dtype.kind not in "buif":
            raise ConfigError(f"expected numbers of height and width {planned}, not {pixels.dtype} {pixels.shape}")
        channels = pixels.shape[2] if pixels.ndim == 3 else 0
        shape = self.shape(row, channels)
        if out is None:
            limits.check("the transformed image's byte count", math.prod(shape) * pixels.itemsize, limits.ARRAY_BYTES)
            out = np.empty(shape, pixels.dtype)
        if pixels.dtype != np.uint8:
            self._check_depth(pixels[0, 0].nbytes)
            fills = _fills(self._fills, channels or 1, pixels.dtype)
            result = any_dtype.render(self._layout, row, np.atleast_3d(pixels), self._filter, fills)
            out[...] = (result.transpose(2, 0, 1) if self._channels_first else result).reshape(shape)
        elif out.flags.c_contiguous and out.dtype == np.uint8:
            self._run(row, pixels.ravel(), _START, channels, out[None])
        else:
            out[...] = self.render(row, pixels)
        return out

    def render_many(self, buffer: Bytes, offsets: Indices, channels: int, out: Array) -> None:
        """Write every row into `out`. Row i's C-contiguous uint8 pixels start at `buffer[offsets[i]]`."""
        if len(offsets) != self._layout.sizes.shape[1] or not self.uniform:
            raise ValueError("render_many needs one offset for each row, and one output size")
        self._run(0, buffer, np.ascontiguousarray(offsets, np.int64), channels, out)

    def _run(self, first: int, buffer: Bytes, offsets: Indices, channels: int, out: Array) -> None:
        shape, layout = (len(offsets), *self.shape(first, channels)), self._layout
        if out.shape != shape or out.dtype != np.uint8 or not out.flags.c_contiguous:
            raise ValueError(f"out must be C-contiguous uint8 {shape}, not {out.dtype} {out.shape}")
        self._check_depth(channels)
        _kernel().render(
            buffer,
            offsets,
            channels or 1,
            first,
            layout.sizes,
            layout.before.table,
            layout.before.border,
            layout.resized,
            self._filter,
            layout.antialias,
            layout.view.table,
            layout.view.border,
            _fills(self._fills, channels or 1, out.dtype),
            self._channels_first,
            out.reshape(-1),
        )

    def _check_depth(self, pixel_bytes: int) -> None:
        """The limits on pixel counts, which `plan` checks, bound the memory only up to four bytes a pixel."""
        if pixel_bytes > 4:
            needed = int(_working_pixels(self._layout).max()) * pixel_bytes
            limits.check("the byte count needed for resizing", needed, limits.ARRAY_BYTES)

    def follow(self, row: int, sample: Any) -> Any:
        """Return `sample` with its boxes, polygons and masks moved as the row's image is; itself if it has none."""
        if not annotations.annotated(sample):
            return sample
        layout = self._layout
        axes = layout.before.axes(row)
        sample = _follow_view(sample, axes, (1.0, 1.0))
        if layout.filter != NO_FILTER:
            down, across = layout.resized[:, row] / [axis.size for axis in axes]
            sample = _follow_view(sample, layout.view.axes(row), (down, across))
        return annotations.map_masks(sample, functools.partial(self._move_masks, row))

    def _move_masks(self, row: int, masks: Array) -> Array:
        height, width = self._layout.sizes[:, row].tolist()
        if len(masks) and masks.shape[1:] != (height, width):
            raise ConfigError("a mask is {}×{}, but its image is {}×{}".format(*masks.shape[1:], height, width))
        plan = Plan(self._layout, False, for_masks=True)
        shape = (len(masks), *plan.shape(row, 0))
        limits.check("the transformed masks' byte count", math.prod(shape) * masks.itemsize, limits.ARRAY_BYTES)
        moved = np.empty(shape, masks.dtype)
        for mask, out in zip(masks, moved, strict=True):
            # Masks are never blended, so the bytes of any dtype can travel as channels.
            plan.render(row, np.ascontiguousarray(mask)[..., None].view(np.uint8), out[..., None].view(np.uint8))
        return moved


def _follow_view(sample: Any, axes: tuple[Axis, Axis], scales: tuple[float, float]) -> Any:
    """Scale boxes and polygons, then move them to the view's region, which clips them, and from there to the view."""
    (y, x), (down, across) = axes, scales
    to_region = np.array([[across, 0, -x.start], [0, down, -y.start]], np.float64)
    top, left = (-axis.offset if axis.step > 0 else axis.offset + 1 for axis in axes)
    to_view = np.array([[x.step, 0, left], [0, y.step, top]], np.float64)
    sample = annotations.move_shapes(sample, to_region, (y.extent, x.extent))
    return annotations.move_shapes(sample, to_view, (y.size, x.size))


@functools.lru_cache(256)
def _fills(fills: tuple[tuple[float, ...], ...], channels: int, dtype: np.dtype[Any]) -> Array:
    """Return the colours of the padding before and after resizing, as 2×C."""
    for fill in fills:
        if len(fill) not in (1, channels):
            raise ConfigError(f"fill has {len(fill)} values, but the image has {channels} channels")
        if dtype.kind in "ui" and not np.iinfo(dtype).min <= min(fill) <= max(fill) <= np.iinfo(dtype).max:
            raise ConfigError(f"fill is {list(fill)}, which an image of {dtype} cannot hold")
    return np.array([np.broadcast_to(fill, channels) for fill in fills]).astype(dtype)


@functools.cache
def _kernel() -> ModuleType:
    from dataservice.transforms import kernel  # Importing Numba takes time and memory.

    return kernel


def warm() -> None:
    """Load or compile the kernel now, so that processes forked later share it."""
    Fused([]).plan(np.ones((1, 2), np.int64), []).render(0, np.zeros((1, 1), np.uint8))
