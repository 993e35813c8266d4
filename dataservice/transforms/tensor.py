"""From H×W×C pixels to the channel-first tensors that a model takes, and the operations on those."""

import math
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from dataservice import hashing
from dataservice.hashing import Draws, Keys
from dataservice.transforms.base import Finishing, Transform, image_of, raw_image_of, with_image
from dataservice_client.arrays import as_array
from dataservice_client.errors import ConfigError
from dataservice_client.finish import Step, finish
from dataservice_client.finish_passes import check_channels

Number = Annotated[float, Field(ge=-1e18, le=1e18)]
PerChannel = Number | Annotated[list[Number], Field(min_length=1, max_length=4096)]
Share = Annotated[float, Field(ge=0, le=1)]
Ratio = Annotated[float, Field(ge=1e-6, le=1e6)]


def _listed(values: Any) -> list[float]:
    return [float(value) for value in np.ravel(values)]


def check_channels_first(name: str, shape: tuple[int, ...]) -> None:
    """Refuse a batch of H×W×C images, in which a box would silently cut across the wrong axes."""
    if len(shape) == 4 and shape[3] in (1, 3, 4) and shape[1] > 4:
        raise ConfigError(f"{name} needs C×H×W images, not the shape {shape[1:]}; put ToTensor in the transforms first")


class PILToTensor(Transform):
    """Lays an H×W×C or H×W image out as C×H×W. Its dtype and values stay as they are."""

    deterministic = True

    def __init__(self) -> None:
        pass

    def __call__(self, sample: Any, draws: Draws) -> Any:
        image = image_of(sample)
        return with_image(sample, (image[None] if image.ndim == 2 else image.transpose(2, 0, 1)).copy())


class _Finished(Finishing):
    """Finishes one sample as a batch of one."""

    def __call__(self, sample: Any, draws: Draws) -> Any:
        image = as_array(raw_image_of(sample))
        images = (image_of(sample) if image is None else image)[None]
        step = self.step(images.shape, np.array([draws.key()], np.uint64))
        return with_image(sample, finish(images, [step])[0])


class ToTensor(_Finished):
    """Lays an image out as C×H×W, and turns uint8 into float32 from 0 to 1. Other dtypes keep their values."""

    deterministic = True

    def __init__(self) -> None:
        pass

    def __call__(self, sample: Any, draws: Draws) -> Any:
        return super().__call__(PILToTensor()(sample, draws), draws)

    def step(self, shape: tuple[int, ...], keys: Keys) -> Step:
        return {"op": "to_float"}


class Normalize(_Finished):
    """Subtracts `mean` from a float C×H×W image and divides it by `std`.

    Each has one value for each channel, or one for all. `inplace` is accepted and has no effect.
    """

    deterministic = True

    def __init__(self, mean: PerChannel, std: PerChannel, inplace: bool = False) -> None:
        self.mean, self.std = _listed(mean), _listed(std)
        if min(map(abs, self.std)) < 1e-18:
            raise ConfigError(f"Normalize: std is {self.std}, and images cannot be divided by zero")
        if len({len(self.mean), len(self.std)} - {1}) > 1:
            raise ConfigError(f"Normalize: mean has {len(self.mean)} values and std {len(self.std)}; give as many")

    def step(self, shape: tuple[int, ...], keys: Keys) -> Step:
        check_channels("Normalize", (len(self.mean), len(self.std)), shape)
        return {"op": "normalize", "mean": self.mean, "std": self.std}


class RandomErasing(_Finished):
    """With probability `p`, overwrites a random rectangle of a C×H×W image.

    `scale` bounds the rectangle's share of the area, and `ratio` its height over its width. `value` is a number, one
    for each channel, or "random" for standard normal noise in float images. `inplace` is accepted and has no effect.
    """

    _ATTEMPTS = 10

    def __init__(
        self,
        p: Share = 0.5,
        scale: tuple[Share, Share] = (0.02, 0.33),
        ratio: tuple[Ratio, Ratio] = (0.3, 3.3),
        value: Literal["random"] | PerChannel = 0.0,
        inplace: bool = False,
    ) -> None:
        for name, (low, high) in (("scale", scale), ("ratio", ratio)):
            if low > high:
                raise ConfigError(f"RandomErasing: {name} is {[low, high]}; put the smaller bound first")
        self.p, self.scale, self.log_ratio = p, scale, (math.log(ratio[0]), math.log(ratio[1]))
        self.value = value if isinstance(value, str) else _listed(value)

    def step(self, shape: tuple[int, ...], keys: Keys) -> Step:
        check_channels_first("RandomErasing", shape)
        check_channels("RandomErasing", () if self.value == "random" else (len(self.value),), shape)
        boxes = [self._box(shape[-2], shape[-1], Draws(key)) for key in keys.tolist()]
        step = {"op": "erase", "value": self.value, "boxes": np.array(boxes, np.int32).reshape(-1, 4)}
        return {**step, "keys": hashing.derive(keys, 64)} if self.value == "random" else step

    def _box(self, height: int, width: int, draws: Draws) -> tuple[int, int, int, int]:
        for _ in range(self._ATTEMPTS if draws.uniform() < self.p else 0):
            area, ratio = height * width * draws.uniform(*self.scale), math.exp(draws.uniform(*self.log_ratio))
            rows, columns = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
            if rows < height and columns < width:
                top, left = draws.integer(height - rows + 1), draws.integer(width - columns + 1)
                return top, left, top + rows, left + columns
        return 0, 0, 0, 0
