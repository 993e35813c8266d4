"""Geometry for text detection. Each operation only moves a `View`, so any run of them costs one warp."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any

import cv2
import numpy as np
from numpy.typing import NDArray
from pydantic import Field, StrictInt, TypeAdapter, ValidationError

from dataservice import limits
from dataservice.config.specs import Component, explain, unknown
from dataservice.hashing import Draws
from dataservice.transforms import annotations
from dataservice.transforms.base import Transform, with_image
from dataservice.transforms.ocr.regions import Points, Regions, buffers, pixels_of
from dataservice_client.errors import ConfigError
from dataservice_client.wire import Array

Side = Annotated[int, Field(ge=1, le=limits.OUTPUT_SIDE)]
_OTHERS = sorted(annotations.FIELDS - {"text_polys"})


@dataclass(frozen=True)
class View:
    """An image that is not drawn yet. Pixel (0, 0) covers the square from (0, 0) to (1, 1)."""

    matrix: Points
    """3×3, from the source's coordinates to the view's."""
    width: int
    height: int
    regions: Regions
    kept: NDArray[np.bool_]
    canvas: tuple[int, int] | None = None
    """The width and height that the view is padded to."""
    blank_corners: bool = False

    def moved(self, rows: Sequence[Sequence[float]], width: int, height: int) -> "View":
        step = np.array([*rows, (0, 0, 1)], np.float64)
        regions = Regions(self.regions.points @ step[:2, :2].T + step[:2, 2], self.regions.ignored)
        return View(step @ self.matrix, width, height, regions, self.kept, None, self.blank_corners)

    def resized(self, width: int, height: int) -> "View":
        return self.moved([(width / self.width, 0, 0), (0, height / self.height, 0)], width, height)

    def draw(self, image: Array) -> Array:
        width, height = self.canvas or (self.width, self.height)
        limits.check("a side of the transformed image", max(width, height), limits.OUTPUT_SIDE)
        if (height, width) == image.shape[:2] == (self.height, self.width) and (self.matrix == np.eye(3)).all():
            return image
        drawn = buffers.array((height, width, *image.shape[2:]), np.uint8)
        drawn[self.height :] = drawn[: self.height, self.width :] = 0
        # OpenCV puts whole coordinates at the centres of pixels.
        matrix = self.matrix[:2].copy()
        matrix[:, 2] += matrix[:, :2].sum(axis=1) / 2 - 0.5
        border = cv2.BORDER_CONSTANT if self.blank_corners else cv2.BORDER_REPLICATE
        inside = drawn[: self.height, : self.width]
        cv2.warpAffine(image, matrix, (self.width, self.height), inside, cv2.INTER_LINEAR, border)
        return drawn


Move = Callable[[View, Draws], View]


def _move_others(sample: Any, matrix: Points, size: tuple[int, int], canvas: tuple[int, int]) -> Any:
    """Move the boxes, polygons and masks that other datasets have."""
    if not isinstance(sample, Mapping) or not (others := {name: sample[name] for name in _OTHERS if name in sample}):
        return sample
    margins = [(0, 0), (0, canvas[0] - size[0]), (0, canvas[1] - size[1])]
    moved = annotations.move(others, matrix, size)
    return {**sample, **annotations.map_masks(moved, lambda masks: np.pad(masks, margins))}


class Warp(Transform):
    def __init__(self, moves: Sequence[Move]) -> None:
        self.moves = moves

    def __call__(self, sample: Any, draws: Draws) -> Any:
        image, regions = pixels_of(sample), Regions.of(sample)
        view = View(np.eye(3), image.shape[1], image.shape[0], regions, np.ones(len(regions.points), bool))
        for move in self.moves:
            view = move(view, draws)
        drawn = view.draw(image)
        sample = _move_others(sample, view.matrix[:2], (view.height, view.width), drawn.shape[:2])
        return with_image(view.regions.into(sample, view.kept), drawn)


def _flip_left_right(p: float) -> Move:
    def move(view: View, draws: Draws) -> View:
        return view.moved([(-1, 0, view.width), (0, 1, 0)], view.width, view.height) if draws.uniform() < p else view

    return move


def _flip_up_down(p: float) -> Move:
    def move(view: View, draws: Draws) -> View:
        return view.moved([(1, 0, 0), (0, -1, view.height)], view.width, view.height) if draws.uniform() < p else view

    return move


def _span(value: Any) -> tuple[Any, Any]:
    return value if isinstance(value, tuple) else (value, value)


def _affine(rotate: Any, scale: Any) -> Move:
    def move(view: View, draws: Draws) -> View:
        angle, factor = math.radians(draws.uniform(*_span(rotate))), draws.uniform(*_span(scale))
        cos, sin, x, y = factor * math.cos(angle), factor * math.sin(angle), view.width / 2, view.height / 2
        rows = [(cos, -sin, x - cos * x + sin * y), (sin, cos, y - sin * x - cos * y)]
        return replace(view.moved(rows, view.width, view.height), blank_corners=True)

    return move


def _resize(size: Any) -> Move:
    low, high = sorted(_span(size))
    in_pixels = isinstance(low, int) and isinstance(high, int)
    if in_pixels and high < 8:
        raise ConfigError(f"Resize: whole numbers mean pixels; for a factor, write {float(high)} in place of {high}")

    def move(view: View, draws: Draws) -> View:
        if in_pixels:
            side = low + draws.integer(high - low + 1)
            return view.resized(side, side)
        factor = draws.uniform(low, high)
        width, height = max(1, round(view.width * factor)), max(1, round(view.height * factor))
        limits.check("a side of the resized image", max(width, height), 16 * limits.OUTPUT_SIDE)
        return view.resized(width, height)

    return move


_Chance = Annotated[float, Field(ge=0, le=1)]
_Angle = Annotated[float, Field(ge=-360, le=360)]
_Factor = Annotated[float, Field(ge=0.01, le=100)]
_Size = Annotated[StrictInt, Field(ge=1, le=limits.OUTPUT_SIDE)] | _Factor
# For each of imgaug's steps, what makes it, and the type and default of each argument.
_STEPS: dict[str, tuple[Callable[..., Move], dict[str, tuple[Any, Any]]]] = {
    "Fliplr": (_flip_left_right, {"p": (_Chance, 1)}),
    "Flipud": (_flip_up_down, {"p": (_Chance, 1)}),
    "Affine": (
        _affine,
        {"rotate": (_Angle | tuple[_Angle, _Angle], 0), "scale": (_Factor | tuple[_Factor, _Factor], 1)},
    ),
    "Resize": (_resize, {"size": (_Size | tuple[_Size, _Size], 1.0)}),
}
_DBNET_STEPS = [
    Component(type="Fliplr", args={"p": 0.5}),
    Component(type="Affine", args={"rotate": [-10, 10]}),
    Component(type="Resize", args={"size": [0.5, 3]}),
]


def _move_of(step: Component) -> Move:
    if step.type not in _STEPS:
        raise ConfigError(unknown("step", step.type, _STEPS))
    make, known = _STEPS[step.type]
    if not isinstance(step.args, dict):
        raise ConfigError(f"{step.type}: args must be a mapping with {' or '.join(known)}")
    for name in step.args.keys() - known:
        raise ConfigError(f"{step.type}: {unknown('argument', name, known)}")
    checked = {}
    for name, (kind, default) in known.items():
        try:
            checked[name] = TypeAdapter(kind).validate_python(step.args.get(name, default))
        except ValidationError as error:
            raise ConfigError(explain([{**cause, "loc": ()} for cause in error.errors()], step.type, name)) from None
    return make(**checked)


class IaaAugment(Warp):
    """Random flips, rotation and scaling under imgaug's names, drawn as one bilinear warp. `text_polys` follow.

    Each of `augmenter_args` is `{type, args}`: `Fliplr` and `Flipud` take the chance `p`; `Affine` takes `rotate`, in
    degrees clockwise, and `scale`; `Resize` takes `size`, a factor or, in whole numbers, the side in pixels. A pair is
    a range to draw from. The default is DBNet's: flip at 0.5, rotate within ±10°, resize by 0.5 to 3.
    """

    def __init__(
        self, augmenter_args: Annotated[list[Component], Field(max_length=limits.TRANSFORMS)] | None = None
    ) -> None:
        super().__init__([_move_of(step) for step in (_DBNET_STEPS if augmenter_args is None else augmenter_args)])

    def fuse(self, following: Transform) -> Transform | None:
        return Warp([*self.moves, *following.moves]) if isinstance(following, EastRandomCropData) else None


def _free_runs(spans: list[list[int]], length: int) -> list[range]:
    """Return the runs of positions that none of the spans, each a start and an end, covers."""
    runs, reached = [], 0
    for start, end in [*sorted(spans), [length, length]]:
        if min(start, length) > reached:
            runs.append(range(reached, min(start, length)))
        reached = max(reached, end)
    return runs


def _two_edges(runs: list[range], draws: Draws) -> list[int]:
    chosen = (runs[draws.integer(len(runs))] for _ in range(2))
    return sorted(run[draws.integer(len(run))] for run in chosen)


class EastRandomCropData(Warp):
    """Crops at random without cutting text that counts, and scales the crop to `size` (width, height).

    A crop must hold some such text and span `min_crop_side_ratio` of each side; after `max_tries` misses the whole
    image is used. With `keep_ratio` the crop lies at the top left of a black canvas; without, it is stretched.
    Regions wholly outside are dropped. `require_original_image` has no effect, as in DBNet.
    """

    def __init__(
        self,
        size: tuple[Side, Side] = (640, 640),
        max_tries: Annotated[int, Field(ge=0, le=10_000)] = 50,
        min_crop_side_ratio: Annotated[float, Field(ge=0, le=1)] = 0.1,
        require_original_image: bool = False,
        keep_ratio: bool = True,
    ) -> None:
        super().__init__([self._move])
        self.size, self.max_tries, self.least, self.keep_ratio = size, max_tries, min_crop_side_ratio, keep_ratio

    def _choose(self, view: View, boxes: list[list[int]], draws: Draws) -> tuple[int, int, int, int]:
        columns = _free_runs([box[0::2] for box in boxes], view.width)
        rows = _free_runs([box[1::2] for box in boxes], view.height)
        for _ in range(self.max_tries if boxes and columns and rows else 0):
            (left, right), (top, bottom) = _two_edges(columns, draws), _two_edges(rows, draws)
            if (
                right - left >= max(1, self.least * view.width)
                and bottom - top >= max(1, self.least * view.height)
                and any(x0 < right and x1 > left and y0 < bottom and y1 > top for x0, y0, x1, y1 in boxes)
            ):
                return left, top, right, bottom
        return 0, 0, view.width, view.height

    def _move(self, view: View, draws: Draws) -> View:
        low, high = view.regions.points.min(axis=1), view.regions.points.max(axis=1)
        boxes = np.hstack([np.floor(low), np.ceil(high)])[~view.regions.ignored].astype(np.int64)
        left, top, right, bottom = self._choose(view, boxes.tolist(), draws)
        wide, tall = right - left, bottom - top
        width, height = self.size
        if self.keep_ratio and width * tall <= height * wide:
            height = max(1, tall * width // wide)
        elif self.keep_ratio:
            width = max(1, wide * height // tall)
        x, y = width / wide, height / tall
        kept = ((high >= (left, top)) & (low <= (right, bottom))).all(axis=1)
        return replace(view.moved([(x, 0, -left * x), (0, y, -top * y)], width, height), kept=kept, canvas=self.size)


class ResizeShortSize(Transform):
    """Enlarges an image whose short side is under `short_size` to that, keeping its proportions. It never shrinks.

    With `resize_text_polys` false, `text_polys` stay in the original image's coordinates.
    """

    deterministic = True

    def __init__(self, short_size: Side, resize_text_polys: bool = True) -> None:
        self.short_size, self.resize_text_polys = short_size, resize_text_polys

    def __call__(self, sample: Any, draws: Draws) -> Any:
        image = pixels_of(sample)
        factor = self.short_size / min(image.shape[:2])
        if factor <= 1:
            return with_image(sample, image)
        limits.check("a side of the resized image", round(max(image.shape[:2]) * factor), limits.OUTPUT_SIDE)
        resized = cv2.resize(image, None, fx=factor, fy=factor)
        sample = _move_others(sample, np.eye(2, 3) * factor, resized.shape[:2], resized.shape[:2])
        if self.resize_text_polys:
            regions = Regions.of(sample)
            sample = Regions(regions.points * factor, regions.ignored).into(sample)
        return with_image(sample, resized.reshape(*resized.shape[:2], *image.shape[2:]))
