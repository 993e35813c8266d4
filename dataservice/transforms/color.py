"""Transforms that change an image's values and not its geometry."""

import math
from collections.abc import Callable
from typing import Annotated, Any, Literal

import cv2
import numpy as np
from pydantic import Field

from dataservice.hashing import Draws
from dataservice.transforms import pixels
from dataservice.transforms.base import Transform, with_image
from dataservice_client.errors import ConfigError
from dataservice_client.wire import Array

Factor = Annotated[float, Field(ge=0, le=255)]
Jitter = Factor | tuple[Factor, Factor] | None
Turn = Annotated[float, Field(ge=-0.5, le=0.5)]
KernelSide = Annotated[int, Field(ge=1, le=1023)]
Sigma = Annotated[float, Field(ge=1e-6, le=1e6)]


def ordered(name: str, bounds: Any) -> tuple[float, float]:
    low, high = bounds
    if low > high:
        raise ConfigError(f"{name} is {[low, high]}; put the smaller bound first")
    return low, high


class ColorJitter(Transform):
    """Changes brightness, contrast, saturation and hue by random amounts, in a random order.

    `brightness`, `contrast` and `saturation` are each a range of factors, or a number x for the range from 1 - x to
    1 + x. `hue` is a range within ±0.5 of a turn, or a number x for -x to x.
    """

    def __init__(
        self,
        brightness: Jitter = 0.0,
        contrast: Jitter = 0.0,
        saturation: Jitter = 0.0,
        hue: Annotated[float, Field(ge=0, le=0.5)] | tuple[Turn, Turn] | None = 0.0,
    ) -> None:
        self.changes: list[tuple[Callable[[Array, float], Array], tuple[float, float]]] = []
        for change, given, neutral, least in (
            (pixels.brightness, brightness, 1, 0.0),
            (pixels.contrast, contrast, 1, 0.0),
            (pixels.saturation, saturation, 1, 0.0),
            (pixels.hue, hue, 0, -0.5),
        ):
            if isinstance(given, int | float):
                given = max(neutral - given, least), neutral + given
            if given is not None and tuple(given) != (neutral, neutral):
                self.changes.append((change, ordered(change.__name__, given)))

    def __call__(self, sample: Any, draws: Draws) -> Any:
        def jitter(image: Array) -> Array:
            left = self.changes.copy()
            while left:
                change, bounds = left.pop(draws.integer(len(left)))
                image = change(image, draws.uniform(*bounds))
            return image

        return pixels.recolored("ColorJitter", sample, jitter)


class Grayscale(Transform):
    """Turns RGB into grey: an H×W image, or with `num_output_channels=3` three equal channels."""

    deterministic = True

    def __init__(self, num_output_channels: Literal[1, 3] = 1) -> None:
        self.channels = num_output_channels

    def __call__(self, sample: Any, draws: Draws) -> Any:
        image = pixels.pixels_of("Grayscale", sample)
        gray = image[..., 0] if image.shape[2:] == (1,) else pixels.gray(image)
        return with_image(sample, gray if self.channels == 1 else cv2.cvtColor(gray, cv2.COLOR_GRAY2RGB))


class GaussianBlur(Transform):
    """Blurs with a Gaussian, reflecting the image at its edges.

    `kernel_size` is odd: one number, or (width, height). `sigma` is a number, or a range to draw it from.
    """

    def __init__(
        self,
        kernel_size: KernelSide | Annotated[list[KernelSide], Field(min_length=1, max_length=2)],
        sigma: Sigma | Annotated[list[Sigma], Field(min_length=1, max_length=2)] | tuple[Sigma, Sigma] = (0.1, 2.0),
    ) -> None:
        self.sides: list[int] = np.resize(kernel_size, 2).tolist()
        if not all(side % 2 for side in self.sides):
            raise ConfigError(f"GaussianBlur: kernel_size is {kernel_size}, and must be odd")
        self.sigma = ordered("sigma", np.resize(sigma, 2).tolist())
        self.deterministic = self.sigma[0] == self.sigma[1]

    def __call__(self, sample: Any, draws: Draws) -> Any:
        sigma = draws.uniform(*self.sigma)
        # Taps beyond 3.5 sigma weigh less than an eighth of a grey level together.
        across, down = (cv2.getGaussianKernel(min(side, 2 * math.ceil(3.5 * sigma) + 1), sigma) for side in self.sides)
        return pixels.recolored("GaussianBlur", sample, lambda image: cv2.sepFilter2D(image, -1, across, down))
