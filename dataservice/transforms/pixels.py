"""Colour operations on uint8 H×W×3 and H×W arrays. Each follows Pillow's, which is what torchvision calls."""

from collections.abc import Callable
from typing import Any

import cv2
import numpy as np

from dataservice.transforms.base import image_of, with_image
from dataservice_client.errors import ConfigError
from dataservice_client.wire import Array

_LEVELS = np.arange(256)
_LUMA = np.tile([0.299, 0.587, 0.114], (3, 1))
_IDENTITY = np.eye(3)


def pixels_of(
    name: str, sample: Any, dtypes: tuple[Any, ...] = (np.uint8,), channels: tuple[int, ...] = (1, 3)
) -> Array:
    """Return a sample's image, if the transform `name` can work on it."""
    image = image_of(sample)
    if image.dtype not in dtypes or not image.size or (image.ndim == 3 and image.shape[2] not in channels):
        kinds = " or ".join(np.dtype(dtype).name for dtype in dtypes)
        raise ConfigError(
            f"{name} needs a {kinds} H×W×C image with C in {channels}, not {image.dtype} of shape {image.shape}; "
            "put it before ToTensor or PILToTensor"
        )
    return image


def recolored(name: str, sample: Any, change: Callable[[Array], Array]) -> Any:
    """Return the sample with `change` applied to its image, which `change` sees as H×W if it has one channel."""
    image = pixels_of(name, sample)
    return with_image(sample, change(image[..., 0] if image.shape[2:] == (1,) else image).reshape(image.shape))


def gray(image: Array) -> Array:
    return image if image.ndim == 2 else cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)


def brightness(image: Array, factor: float) -> Array:
    return cv2.addWeighted(image, factor, image, 0, 0)


def contrast(image: Array, factor: float) -> Array:
    mean = int(cv2.mean(gray(image))[0] + 0.5)
    return cv2.addWeighted(image, factor, image, 0, mean * (1 - factor))


def saturation(image: Array, factor: float) -> Array:
    if image.ndim == 2:
        return image
    return cv2.transform(image, _LUMA + factor * (_IDENTITY - _LUMA))


def hue(image: Array, turns: float) -> Array:
    if image.ndim == 2:
        return image
    hsv = cv2.cvtColor(image, cv2.COLOR_RGB2HSV_FULL)
    # OpenCV writes a full turn as 256, and reads it as 255.
    shifted = ((_LEVELS / 256 + turns) % 1 * 255 + 0.5).astype(np.uint8)
    cv2.insertChannel(cv2.LUT(cv2.extractChannel(hsv, 0), shifted), hsv, 0)
    return cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB_FULL, hsv)


def sharpness(image: Array, factor: float) -> Array:
    """Move away from a smoothed image, which is 9 parts the 3×3 mean and 4 parts the pixel. The border stays."""
    smooth = (1 - factor) * 9 / 13
    out = cv2.addWeighted(image, 1 - smooth, cv2.blur(image, (3, 3)), smooth, 0)
    out[0], out[-1], out[:, 0], out[:, -1] = image[0], image[-1], image[:, 0], image[:, -1]
    return out


def posterize(image: Array, bits: int) -> Array:
    return image & np.uint8(256 - (1 << 8 - bits))


def solarize(image: Array, threshold: float) -> Array:
    return cv2.LUT(image, np.where(threshold > _LEVELS, _LEVELS, 255 - _LEVELS).astype(np.uint8))


def _mapped(image: Array, tables: Array) -> Array:
    """Look each channel up in its column of the 256×C `tables`."""
    return cv2.LUT(image, np.ascontiguousarray(tables.clip(0, 255), np.uint8)[None])


def autocontrast(image: Array) -> Array:
    # Down the rows first, as NumPy is slow along an axis of three.
    low, high = image.min(axis=0).min(axis=0), image.max(axis=0).max(axis=0)
    span = high - low
    if span.min() == 255:
        return image
    levels = _LEVELS[:, None]
    return _mapped(image, np.where(span, (levels - low) * 255 // np.maximum(span, 1), levels))


def equalize(image: Array) -> Array:
    tables = []
    for channel in range(1 if image.ndim == 2 else 3):
        counts = cv2.calcHist([image], [channel], None, [256], [0, 256]).ravel().astype(np.int64)
        below = counts.cumsum() - counts
        step = int(below[counts.nonzero()[0][-1]]) // 255
        tables.append((below + step // 2) // step if step else _LEVELS)
    return _mapped(image, np.array(tables).T)
