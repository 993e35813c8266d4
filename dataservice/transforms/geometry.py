"""Resizing, cropping and padding, with torchvision's names, arguments and meaning."""

import math
from collections.abc import Sequence
from typing import Annotated, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from dataservice import hashing, limits
from dataservice.hashing import Indices, Keys
from dataservice.transforms.fused import Geometric
from dataservice.transforms.view import BICUBIC, BILINEAR, BORDERS, CONSTANT, NEAREST, Layout, first_row
from dataservice_client.errors import ConfigError

Side = Annotated[int, Field(ge=1, le=limits.OUTPUT_SIDE)]
Size = Side | Annotated[Sequence[Side], Field(min_length=1, max_length=2)]
Margin = Annotated[int, Field(ge=-limits.OUTPUT_SIDE, le=limits.OUTPUT_SIDE)]
Padding = Margin | Annotated[Sequence[Margin], Field(min_length=1, max_length=4)]
Fill = float | Annotated[Sequence[float], Field(min_length=1, max_length=256)]
PaddingMode = Literal["constant", "edge", "reflect", "symmetric"]
Interpolation = Literal["nearest", "nearest-exact", "bilinear", "bicubic", 0, 2, 3]
Share = Annotated[float, Field(ge=0, le=1e6)]
Ratio = Annotated[float, Field(ge=1e-6, le=1e6)]

_FILTERS = {"nearest": NEAREST, "nearest-exact": NEAREST, "bilinear": BILINEAR, "bicubic": BICUBIC}
_PILLOW_FILTERS = {0: NEAREST, 2: BILINEAR, 3: BICUBIC}
_ATTEMPTS = 10


def _listed(value: float | Sequence[float]) -> list[float]:
    return list(value) if isinstance(value, Sequence) else [value]


def _pair(size: Size) -> Indices:
    """Return the height and width as 2×1."""
    return np.resize(np.array(size, np.int64), (2, 1))


def _margins(padding: Padding) -> Indices:
    """Return (top, left) and (bottom, right), as 2×2×1."""
    if len(_listed(padding)) == 3:
        raise ConfigError(f"padding is {padding}; give one number, [x, y] or [left, top, right, bottom]")
    return np.resize(np.array(padding, np.int64), (2, 2, 1))[:, ::-1].copy()


def _filter(interpolation: Interpolation) -> int:
    return _FILTERS[interpolation] if isinstance(interpolation, str) else _PILLOW_FILTERS[interpolation]


def _anywhere(slack: Indices, draws: NDArray[np.float64]) -> Indices:
    """Return corners spread evenly from 0 to `slack`, inclusive."""
    return (draws * (slack + 1)).astype(np.int64)


class Resize(Geometric):
    """Resizes the image.

    `size` is [height, width], or one number for the shorter side, which keeps the aspect ratio. `max_size` then
    bounds the longer side; with `size: null` it is the longer side. `interpolation` is "nearest", "bilinear" or
    "bicubic", as Pillow computes them. `antialias: false` skips the smoothing when shrinking, as OpenCV does.
    """

    deterministic = True
    resamples = True

    def __init__(
        self,
        size: Size | None,
        interpolation: Interpolation = "bilinear",
        max_size: Side | None = None,
        antialias: bool | None = True,
    ) -> None:
        sides = [] if size is None else _listed(size)
        if not sides and max_size is None:
            raise ConfigError("give size, max_size or both")
        if sides and max_size is not None and (len(sides) == 2 or max_size <= sides[0]):
            raise ConfigError(f"max_size={max_size} needs size to be one smaller number, but it is {size}")
        self._size = None if size is None else _pair(size)
        self._exact, self._max_size = len(sides) == 2, max_size
        self._filter, self._antialias = _filter(interpolation), antialias is not False

    def place(self, layout: Layout, keys: Keys) -> None:
        layout.resize(self._target(layout.view.size), self._filter, self._antialias)

    def _target(self, sizes: Indices) -> Indices:
        if self._size is not None:
            if self._exact:
                return self._size
            sizes = sizes * self._size // sizes.min(0)
        if self._max_size is not None:
            longer = sizes.max(0)
            bounded = np.maximum(sizes * self._max_size // longer, 1)
            sizes = bounded if self._size is None else np.where(longer > self._max_size, bounded, sizes)
        return sizes


class CenterCrop(Geometric):
    """Keeps the middle of the image. `size` is [height, width] or one side. A smaller image is padded with zeros."""

    deterministic = True
    pads = True

    def __init__(self, size: Size) -> None:
        self._size = _pair(size)

    def place(self, layout: Layout, keys: Keys) -> None:
        view = layout.view
        half = (view.size - self._size) / 2
        view.surround(CONSTANT, (0,))
        view.crop(np.where(half < 0, half, np.rint(half)).astype(np.int64), self._size)


class Pad(Geometric):
    """Adds a border.

    `padding` is one number, [x, y] or [left, top, right, bottom]; a negative one crops. `padding_mode` is "constant"
    (`fill`: one value, or one for each channel), "edge", "reflect" (without repeating the edge) or "symmetric".
    """

    deterministic = True
    pads = True

    def __init__(self, padding: Padding, fill: Fill | None = 0, padding_mode: PaddingMode = "constant") -> None:
        margins = _margins(padding)
        self._cut, self.added = np.maximum(-margins, 0), np.maximum(margins, 0)
        self._cuts = bool(self._cut.any())
        self._border = BORDERS.index(padding_mode)
        self._fill = tuple(_listed(fill)) if fill is not None and self._border == CONSTANT else (0,)

    def place(self, layout: Layout, keys: Keys) -> None:
        size = self.surround(layout)
        layout.view.crop(-self.added[0], size)

    def surround(self, layout: Layout) -> Indices:
        """Cut off the negative margins, choose the border, and return the sizes that the positive ones give."""
        view = layout.view
        if self._cuts:
            left = view.size - self._cut.sum(0)
            if left.min(initial=1) < 1:
                row = first_row(left < 1)
                height, width = view.size[:, row]
                raise ConfigError(f"the negative padding leaves nothing of a {height}×{width} image", row=row)
            view.crop(self._cut[0], left)
        view.surround(self._border, self._fill)
        size: Indices = view.size + (self.added[0] + self.added[1])
        return size


class RandomCrop(Geometric):
    """Keeps a part of the image, at a random place. `size` is [height, width] or one side.

    `padding`, `fill` and `padding_mode` first add a border, as in `Pad`. An image that is still too small is an
    error, unless `pad_if_needed` is set.
    """

    def __init__(
        self,
        size: Size,
        padding: Padding | None = None,
        pad_if_needed: bool = False,
        fill: Fill | None = 0,
        padding_mode: PaddingMode = "constant",
    ) -> None:
        self._size, self._pad_if_needed = _pair(size), pad_if_needed
        self._pad = Pad(padding or 0, fill, padding_mode)
        self.pads = bool(padding) or pad_if_needed

    def place(self, layout: Layout, keys: Keys) -> None:
        slack = (self._pad.surround(layout) if self.pads else layout.view.size) - self._size
        margin = self._pad.added[0]
        if self._pad_if_needed:  # What is missing is added on both sides.
            margin, slack = margin - np.minimum(slack, 0), np.abs(slack)
        elif slack.min(initial=0) < 0:
            row = first_row(slack < 0)
            wanted, found = ("{}×{}".format(*size) for size in (self._size[:, 0], (slack + self._size)[:, row]))
            raise ConfigError(f"RandomCrop cannot take {wanted} from a {found} image; set pad_if_needed", row=row)
        layout.view.crop(_anywhere(slack, hashing.uniform(keys, 2).T) - margin, self._size)


class RandomResizedCrop(Geometric):
    """Keeps a random part of the image and resizes it to `size`, which is [height, width] or one side.

    `scale` bounds the part's share of the area, and `ratio` its width over its height. If ten draws do not fit, the
    middle is kept. `interpolation` and `antialias` are as in `Resize`.
    """

    resamples = True

    def __init__(
        self,
        size: Size,
        scale: tuple[Share, Share] = (0.08, 1.0),
        ratio: tuple[Ratio, Ratio] = (3 / 4, 4 / 3),
        interpolation: Interpolation = "bilinear",
        antialias: bool | None = True,
    ) -> None:
        for name, (low, high) in (("scale", scale), ("ratio", ratio)):
            if low > high:
                raise ConfigError(f"{name} is {[low, high]}; give the smaller bound first")
        self._size, self._scale, self._ratio = _pair(size), scale, ratio
        self._filter, self._antialias = _filter(interpolation), antialias is not False

    def place(self, layout: Layout, keys: Keys) -> None:
        whole = layout.view.size
        draws = hashing.uniform(keys, 2 + 2 * _ATTEMPTS).T.copy()
        (least, most), (low, high) = self._scale, map(math.log, self._ratio)
        area = (least + (most - least) * draws[2::2]) * (whole[0] * whole[1])
        ratio = np.exp(low + (high - low) * draws[3::2])
        tried = np.rint(np.sqrt([area / ratio, area * ratio]))  # 2 × attempts × B
        within = (tried > 0) & (tried <= whole[:, None])
        fits = within[0] & within[1]
        size = tried[:, fits.argmax(0), np.arange(len(keys))].astype(np.int64)
        corner = _anywhere(whole - size, draws[:2])
        found = fits.any(0)
        if not found.all():
            middle = np.rint([whole[1] / self._ratio[0], whole[0] * self._ratio[1]]).clip(1, whole).astype(np.int64)
            size, corner = np.where(found, size, middle), np.where(found, corner, (whole - middle) // 2)
        layout.view.crop(corner, size)
        layout.resize(self._size, self._filter, self._antialias)
