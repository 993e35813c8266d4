"""A generated dataset, for trying the service without any files."""

from functools import cached_property
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from dataservice import hashing, limits
from dataservice.hashing import Indices
from dataservice.sources.base import Source
from dataservice_client.wire import Array

_SHAPES = ["circle", "square", "triangle", "diamond", "ring", "cross", "star", "moon", "heart", "stripes"]
_DRAWING = 1  # Raise it when the pictures change.


class Demo(Source):
    """Coloured shapes of ten classes, each in its own place and colours. Gives `image` and `label`.

    `length` is the number of samples and `size` the side of each picture in pixels. Sample i has the label i % 10.
    """

    def __init__(
        self,
        length: Annotated[int, Field(ge=0, le=1 << 48)] = 500,
        size: Annotated[int, Field(ge=8, le=1024)] = 64,
    ) -> None:
        self._length, self._size = length, size
        self.classes = list(_SHAPES)
        self.fingerprint = self.version = hashing.digest("Demo", _DRAWING, length, size)

    def __len__(self) -> int:
        return self._length

    def read(self, index: int) -> dict[str, Any]:
        return {"image": self.read_columns(np.array([index]))["image"][0], "label": int(index) % len(_SHAPES)}

    def read_columns(self, indices: Indices) -> dict[str, Array]:
        size, count = self._size, len(indices)
        limits.check("the size of the batch in bytes", count * size * size * 3, limits.BATCH_BYTES)
        labels = indices.astype(np.int64) % len(_SHAPES)
        draws = hashing.uniform(hashing.derive(_DRAWING, indices), 8)
        top, left = (draws[:, :2] * (size // 4 + 1)).astype(np.intp).T
        windows = np.lib.stride_tricks.sliding_window_view(self._masks, (size, size), axis=(1, 2))
        masks = windows[labels, top, left]  # count × size × size
        dark, bright = (draws[:, 2:5] * 80).astype(np.uint8), (draws[:, 5:] * 145 + 110).astype(np.uint8)
        images = np.empty((count, size, size, 3), np.uint8)
        for channel in range(3):
            images[..., channel] = masks * (bright - dark)[:, channel, None, None] + dark[:, channel, None, None]
        return {"image": images, "label": labels}

    def locate(self, index: int) -> str:
        return f"generated picture {index}"

    def labels(self, column: str = "label") -> Array | None:
        if column != "label":
            return None
        limits.check("the size of the labels in bytes", self._length * 8, limits.ARRAY_BYTES)
        return np.arange(self._length, dtype=np.int64) % len(_SHAPES)

    @cached_property
    def _masks(self) -> Array:
        """Each shape on a canvas a quarter larger than the picture, of which a sample shows one window."""
        side = self._size + self._size // 4
        y, x = (np.mgrid[:side, :side] - (side - 1) / 2) / (0.34 * self._size)
        squared, box = x * x + y * y, np.maximum(abs(x), abs(y))
        shapes = [
            squared < 1,
            box < 0.8,
            (y < 0.8) & (abs(x) * 1.8 < y + 1),
            abs(x) + abs(y) < 1,
            (squared < 1) & (squared > 0.36),
            (box < 1) & (np.minimum(abs(x), abs(y)) < 0.3),
            np.sqrt(abs(x)) + np.sqrt(abs(y)) < 1.15,
            (squared < 1) & ((x - 0.5) ** 2 + y * y > 0.6),
            x * x + (0.3 - 1.25 * y - np.sqrt(abs(x)) * 0.8) ** 2 < 0.9,
            (box < 1) & (np.floor((y + 1) * 2.5) % 2 == 0),
        ]
        return np.array(shapes, np.uint8)
