"""The text regions of a sample: `text_polys`, with one of `texts` and of `ignore_tags` for each."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from dataservice.hashing import Draws
from dataservice.transforms.base import Transform, image_of
from dataservice_client.buffers import Buffers
from dataservice_client.errors import ConfigError, DecodeError
from dataservice_client.wire import Array

Points = NDArray[np.float64]
_FARTHEST = 1 << 24

# Enough for the crop and the four maps of each sample in a batch of 32.
buffers = Buffers(keep=160)


def pixels_of(sample: Any) -> Array:
    image = image_of(sample)
    if image.dtype != np.uint8 or not image.size or image.shape[2:] not in ((), (1,), (3,), (4,)):
        raise ConfigError(
            f"text-detection transforms need a uint8 H×W×C image, not {image.dtype} {image.shape}; put ToTensor last"
        )
    return image


@dataclass(frozen=True)
class Regions:
    points: Points
    """K×P×2. A polygon with fewer points repeats its last."""
    ignored: NDArray[np.bool_]

    @classmethod
    def of(cls, sample: Any, *, required: bool = False) -> Self:
        polygons = sample.get("text_polys") if isinstance(sample, Mapping) else None
        if polygons is None and required:
            raise ConfigError("the target maps need the field 'text_polys', which the sample does not have")
        if polygons is None or not len(polygons):
            return cls(np.zeros((0, 4, 2)), np.zeros(0, bool))
        try:
            most = max(map(len, polygons))
            padded = [one if len(one) == most else [*one, *[one[-1]] * (most - len(one))] for one in polygons]
            points = np.array(padded, np.float64)
        except (TypeError, ValueError, IndexError):
            points = np.zeros(0)
        if points.ndim != 3 or points.shape[2] != 2 or not np.abs(points).max() < _FARTHEST:
            raise DecodeError(f"text_polys must be polygons of (x, y) points within ±{_FARTHEST}")
        for name in ("texts", "ignore_tags"):
            if len(sample.get(name, points)) != len(points):
                raise DecodeError(f"the sample has {len(points)} text_polys, but {len(sample[name])} {name}")
        return cls(points, np.array(sample.get("ignore_tags", [False] * len(points)), bool))

    def into(self, sample: Any, kept: NDArray[np.bool_] | None = None) -> Any:
        """Return `sample` with these regions, or the `kept` ones, in the form that it had: lists or an array."""
        if not len(self.points):
            return sample
        rows = list(range(len(self.points))) if kept is None else np.flatnonzero(kept).tolist()
        old, points = sample["text_polys"], self.points[rows].astype(np.float32)
        changed: dict[str, Any] = {"text_polys": points, "ignore_tags": self.ignored[rows].tolist()}
        if not isinstance(old, np.ndarray):
            changed["text_polys"] = [one[: len(old[row])] for row, one in zip(rows, points.tolist(), strict=True)]
        if "texts" in sample:
            changed["texts"] = [sample["texts"][row] for row in rows]
        return {**sample, **changed}


class PolygonsAs(Transform):
    """Gives `text_polys` to DBNet's own pre-processes as the array that they expect, and to collation as lists."""

    deterministic = True

    def __init__(self, array: bool) -> None:
        self.array = array

    def __call__(self, sample: Any, draws: Draws) -> Any:
        if "text_polys" not in sample:
            return sample
        points = Regions.of(sample).points.astype(np.float32)
        return {**sample, "text_polys": points if self.array else points.tolist()}
