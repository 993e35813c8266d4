"""Makes a sample's boxes, polygons and masks follow its image.

Coordinates are continuous: the pixel in row y and column x covers [x, x + 1) × [y, y + 1).
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from dataservice_client.errors import ConfigError
from dataservice_client.wire import Array

FIELDS = frozenset({"boxes", "polygons", "text_polys", "mask", "masks"})


def annotated(sample: Any) -> bool:
    return isinstance(sample, Mapping) and not FIELDS.isdisjoint(sample)


def move(sample: Any, matrix: Array, size: tuple[int, int]) -> Any:
    """Return `sample` with its annotations moved onto an image of `size` (height, width), or itself if it has none.

    The 2×3 `matrix` takes (x, y, 1) in the old image to (x, y) in the new. A box becomes the box around its moved
    corners, clipped to the image, and is kept even if that leaves it empty. `polygons` and `text_polys` are not
    clipped. Masks take the nearest pixel, and 0 outside.
    """
    if not annotated(sample):
        return sample
    return map_masks(move_shapes(sample, matrix, size), lambda masks: _warp(masks, matrix, size))


def move_shapes(sample: Mapping[str, Any], matrix: Array, size: tuple[int, int]) -> dict[str, Any]:
    """Do as `move` does, to the boxes and polygons alone."""
    moved = dict(sample)
    if (boxes := sample.get("boxes")) is not None:
        corners = _apply(matrix, _coordinates("boxes", boxes, 4)[..., [[0, 1], [2, 1], [2, 3], [0, 3]]])
        around = np.concatenate([corners.min(-2), corners.max(-2)], -1)
        moved["boxes"] = _like(boxes, around.clip(0, size[::-1] * 2))
    for name in ("polygons", "text_polys"):
        if (polygons := sample.get(name)) is not None:
            ragged = isinstance(polygons, list | tuple)
            parts = polygons if ragged else [polygons]
            parts = [_like(part, _apply(matrix, _coordinates(name, part, 2))) for part in parts]
            moved[name] = parts if ragged else parts[0]
    return moved


def map_masks(sample: Mapping[str, Any], change: Callable[[Array], Array]) -> dict[str, Any]:
    """Return `sample` with `change`, which takes and gives N×H×W, applied to its `mask` and `masks`."""
    changed = dict(sample)
    for name in ("mask", "masks"):
        if sample.get(name) is None:
            continue
        masks = np.asarray(sample[name])
        if masks.ndim in (2, 3):
            changed[name] = change(masks) if masks.ndim == 3 else change(masks[None])[0]
        elif masks.size:
            raise ConfigError(f"the field {name!r} must be H×W or N×H×W, but its shape is {masks.shape}")
    return changed


def _coordinates(name: str, value: Any, width: int) -> Array:
    try:
        array: Array = np.asarray(value)
    except ValueError:
        raise ConfigError(f"the field {name!r} must hold rows of {width} numbers, but its rows differ") from None
    if array.shape == (0,):
        return array.reshape(0, width)
    if array.dtype.kind not in "iuf" or array.shape[-1:] != (width,):
        raise ConfigError(f"the field {name!r} must hold rows of {width} numbers, not {array.dtype} {array.shape}")
    return array


def _apply(matrix: Array, points: Array) -> Array:
    # Not a matrix product, whose rounding varies with the CPU.
    moved: Array = points[..., :1] * matrix[:, 0] + points[..., 1:] * matrix[:, 1] + matrix[:, 2]
    return moved


def _like(original: Any, moved: Array) -> Any:
    """Return lists for lists, and otherwise an array of the original's dtype."""
    if isinstance(original, list | tuple):
        return moved.tolist()
    dtype = np.asarray(original).dtype
    if dtype.kind != "f":
        moved = np.rint(moved).clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
    return moved.astype(dtype)


def _warp(masks: Array, matrix: Array, size: tuple[int, int]) -> Array:
    (a, b, left), (c, d, top) = matrix
    determinant = a * d - b * c
    if not determinant or not masks.size:
        return np.zeros((len(masks), *size), masks.dtype)
    y, x = np.arange(size[0])[:, None] + 0.5 - top, np.arange(size[1]) + 0.5 - left
    columns, rows = np.floor((d * x - b * y) / determinant), np.floor((a * y - c * x) / determinant)
    count, height, width = masks.shape
    inside = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
    warped: Array = masks.reshape(count, -1).take(np.where(inside, rows * width + columns, 0).astype(np.intp), 1)
    warped *= inside
    return warped
