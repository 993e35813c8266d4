"""Rotations, shears and other affine maps.

A matrix takes (x, y, 1) in the old image to (x, y) in the new, where a pixel covers the unit square at its index.
"""

import math
from typing import Annotated, Any

import cv2
import numpy as np
from pydantic import Field

from dataservice import limits
from dataservice.hashing import Draws
from dataservice.transforms import annotations
from dataservice.transforms.base import Transform, with_image
from dataservice.transforms.color import ordered
from dataservice.transforms.geometry import Interpolation
from dataservice.transforms.pixels import pixels_of
from dataservice.transforms.tensor import Ratio, Share
from dataservice_client.errors import ConfigError
from dataservice_client.wire import Array

Matrix = tuple[float, float, float, float, float, float]
Bounded = Annotated[float, Field(ge=-1e6, le=1e6)]
Degrees = Annotated[float, Field(ge=0, le=1e6)] | tuple[Bounded, Bounded]
Slant = Annotated[float, Field(ge=-89, le=89)]
Fill = Bounded | Annotated[list[Bounded], Field(min_length=1, max_length=4)] | None

_FILTERS = {"bilinear": cv2.INTER_LINEAR, 2: cv2.INTER_LINEAR, "bicubic": cv2.INTER_CUBIC, 3: cv2.INTER_CUBIC}
_MAX_SOURCE_SIDE = 32_766  # OpenCV's.


def affine_matrix(
    center: tuple[float, float],
    angle: float = 0,
    shift: tuple[float, float] = (0, 0),
    scale: float = 1,
    shear: tuple[float, float] = (0, 0),
) -> Matrix:
    """Shear along x and then y, turn clockwise and scale, all about `center` and in degrees; then shift."""
    across, down = math.tan(math.radians(shear[0])), math.tan(math.radians(shear[1]))
    cos, sin = (scale * round(part(math.radians(angle % 360)), 15) for part in (math.cos, math.sin))
    a, c = cos + sin * down, sin - cos * down
    b, d = -a * across - sin, cos - c * across
    x, y = center
    return a, b, x + shift[0] - a * x - b * y, c, d, y + shift[1] - c * x - d * y


class Warp:
    """Takes a sample through a matrix for the transform `name`."""

    def __init__(self, name: str, interpolation: Interpolation, fill: Fill) -> None:
        self.name, self.filter = name, _FILTERS.get(interpolation, cv2.INTER_NEAREST)
        self.fill: list[float] = np.ravel(0.0 if fill is None else fill).tolist()
        self.border = self.fill * 4 if len(self.fill) == 1 else self.fill

    def image_of(self, sample: Any) -> Array:
        return pixels_of(self.name, sample, (np.uint8, np.uint16, np.float32), (1, 2, 3, 4))

    def __call__(self, sample: Any, image: Array, matrix: Matrix, size: tuple[int, int] | None = None) -> Any:
        """Return the sample with `image`, which is its own, and its annotations moved."""
        height, width = size or image.shape[:2]
        if len(self.fill) not in (1, math.prod(image.shape[2:])):
            raise ConfigError(f"{self.name}: fill has {len(self.fill)} values, but the image is {image.shape}")
        if image.dtype.kind == "u" and not 0 <= min(self.fill) <= max(self.fill) < 256**image.itemsize:
            raise ConfigError(f"{self.name}: fill is {self.fill}, which an image of {image.dtype} cannot hold")
        limits.check("the side of an image to warp", max(*image.shape[:2], height, width), _MAX_SOURCE_SIDE)
        a, b, x, c, d, y = matrix
        # OpenCV puts pixels' centres on whole numbers. The nudge makes a tie go to the later pixel, not the even one.
        nudge = 2**-10 if self.filter == cv2.INTER_NEAREST else 0
        centred = np.array([[a, b, x + (a + b) * (0.5 - nudge) - 0.5], [c, d, y + (c + d) * (0.5 - nudge) - 0.5]])
        whole_pixels = (a, b, c, d) == (1, 0, 0, 1) and x % 1 == y % 1 == 0
        flags = cv2.INTER_NEAREST if whole_pixels else self.filter
        moved = cv2.warpAffine(image, centred, (width, height), flags=flags, borderValue=self.border)
        if annotations.annotated(sample):
            sample = annotations.move(sample, np.reshape(matrix, (2, 3)), (height, width))
        return with_image(sample, moved.reshape(height, width, *image.shape[2:]))


def _range(name: str, given: Any) -> tuple[float, float]:
    return ordered(name, (-given, given) if isinstance(given, int | float) else given)


def middle(image: Array) -> tuple[float, float]:
    return image.shape[1] / 2, image.shape[0] / 2


class RandomRotation(Transform):
    """Turns the image counter-clockwise by a random angle.

    `degrees` is a range, or a number x for -x to x. `center` is (x, y), by default the middle. `expand` makes the
    image large enough to hold all of the turned one. `interpolation` is "nearest", "bilinear" or "bicubic". `fill`
    is the value outside the image: one number, or one for each channel.
    """

    def __init__(
        self,
        degrees: Degrees,
        interpolation: Interpolation = "nearest",
        expand: bool = False,
        center: tuple[Bounded, Bounded] | None = None,
        fill: Fill = 0.0,
    ) -> None:
        self.degrees, self.expand, self.center = _range("degrees", degrees), expand, center
        self.warp = Warp("RandomRotation", interpolation, fill)

    def __call__(self, sample: Any, draws: Draws) -> Any:
        image, angle = self.warp.image_of(sample), -draws.uniform(*self.degrees)
        if not self.expand:
            return self.warp(sample, image, affine_matrix(self.center or middle(image), angle))
        a, b, _, c, d, _ = affine_matrix((0, 0), angle)
        x, y = middle(image)
        reach_x, reach_y = abs(a) * x + abs(b) * y, abs(c) * x + abs(d) * y
        if angle % 90:
            width, height = (
                math.ceil(x + reach_x) - math.floor(x - reach_x),
                math.ceil(y + reach_y) - math.floor(y - reach_y),
            )
        else:
            width, height = round(2 * reach_x), round(2 * reach_y)
        limits.check("the number of pixels after RandomRotation", height * width, limits.IMAGE_PIXELS)
        return self.warp(sample, image, affine_matrix((x, y), angle, (width / 2 - x, height / 2 - y)), (height, width))


class RandomAffine(Transform):
    """Shears, turns clockwise, scales and shifts the image by random amounts. Its size stays.

    `degrees` is a range, or a number x for -x to x. `translate` is the largest shift, as shares of (width, height).
    `scale` is a range of factors. `shear`, in degrees, is a number or a range for the x axis, or four numbers for a
    range on each axis. `center` is (x, y), by default the middle. `interpolation` is "nearest", "bilinear" or
    "bicubic". `fill` is the value outside the image: one number, or one for each channel.
    """

    def __init__(
        self,
        degrees: Degrees,
        translate: tuple[Share, Share] | None = None,
        scale: tuple[Ratio, Ratio] | None = None,
        shear: Annotated[float, Field(ge=0, le=89)]
        | tuple[Slant, Slant]
        | tuple[Slant, Slant, Slant, Slant]
        | None = None,
        interpolation: Interpolation = "nearest",
        fill: Fill = 0.0,
        center: tuple[Bounded, Bounded] | None = None,
    ) -> None:
        self.degrees, self.translate = _range("degrees", degrees), translate or (0, 0)
        self.scale, self.center = ordered("scale", scale or (1, 1)), center
        slants = (-shear, shear) if isinstance(shear, int | float) else shear or (0, 0)
        self.shears = ordered("shear", slants[:2]), ordered("shear", slants[2:] or (0, 0))
        self.warp = Warp("RandomAffine", interpolation, fill)

    def __call__(self, sample: Any, draws: Draws) -> Any:
        image, angle = self.warp.image_of(sample), draws.uniform(*self.degrees)
        most_x, most_y = self.translate[0] * image.shape[1], self.translate[1] * image.shape[0]
        shift = round(draws.uniform(-most_x, most_x)), round(draws.uniform(-most_y, most_y))
        scale, shear = draws.uniform(*self.scale), (draws.uniform(*self.shears[0]), draws.uniform(*self.shears[1]))
        return self.warp(sample, image, affine_matrix(self.center or middle(image), angle, shift, scale, shear))
