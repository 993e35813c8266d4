"""The pass over one image that is not uint8, by NumPy, Pillow and OpenCV."""

import math
from typing import Any

import numpy as np
from PIL import Image

from dataservice import limits
from dataservice.transforms.view import BILINEAR, BORDERS, CONSTANT, NEAREST, Axis, Layout
from dataservice_client.wire import Array


def render(layout: Layout, row: int, pixels: Array, filter: int, fills: Array) -> Array:
    """Return a row's output as H×W×C, in the dtype of `pixels`. Blending is done in float32."""
    pixels = _view(pixels, layout.before.axes(row), layout.before.border, fills[0])
    if not filter:
        return pixels
    height, width = layout.resized[:, row].tolist()
    limits.check("the resized image's byte count", height * width * pixels.shape[2] * 4, limits.ARRAY_BYTES)
    resized = _resize(pixels, height, width, filter, layout.antialias)
    return _view(resized, layout.view.axes(row), layout.view.border, fills[1])


def _view(pixels: Array, axes: tuple[Axis, Axis], border: int, fill: Array) -> Array:
    lows = [min(axis.offset, axis.offset + axis.step * (axis.size - 1)) for axis in axes]
    margins = [(max(-low, 0), max(low + axis.size - axis.extent, 0)) for low, axis in zip(lows, axes, strict=True)]
    (y, x), ((top, bottom), (left, right)) = axes, margins
    pixels = pixels[y.start : y.start + y.extent, x.start : x.start + x.extent]
    if top or bottom or left or right:
        shape = (top + y.extent + bottom, left + x.extent + right, pixels.shape[2])
        limits.check("the padded image's byte count", math.prod(shape) * pixels.itemsize, limits.ARRAY_BYTES)
        mode: Any = "empty" if border == CONSTANT else BORDERS[border]
        pixels = np.pad(pixels, [*margins, (0, 0)], mode)
        if border == CONSTANT:
            pixels[:top] = pixels[top + y.extent :] = pixels[:, :left] = pixels[:, left + x.extent :] = fill
    return pixels[lows[0] + top :, lows[1] + left :][: y.size, : x.size][:: y.step, :: x.step]


def _resize(pixels: Array, height: int, width: int, filter: int, antialias: bool) -> Array:
    if filter == NEAREST:
        return pixels.take(_nearest(pixels.shape[0], height), 0).take(_nearest(pixels.shape[1], width), 1)
    planes = np.ascontiguousarray(pixels.transpose(2, 0, 1), np.float32)
    if antialias:
        kind = Image.Resampling.BILINEAR if filter == BILINEAR else Image.Resampling.BICUBIC
        resized = np.dstack([np.asarray(Image.fromarray(plane).resize((width, height), kind)) for plane in planes])
    else:
        import cv2

        flag = cv2.INTER_LINEAR if filter == BILINEAR else cv2.INTER_CUBIC
        resized = np.dstack([cv2.resize(plane, (width, height), interpolation=flag) for plane in planes])
    if pixels.dtype.kind != "f":
        low, high = (0, 1) if pixels.dtype.kind == "b" else (np.iinfo(pixels.dtype).min, np.iinfo(pixels.dtype).max)
        resized = np.rint(resized, dtype=np.float64).clip(low, high)
    return np.asarray(resized, pixels.dtype)


def _nearest(length: int, resized: int) -> Array:
    ramp = Image.fromarray(np.arange(length, dtype=np.int32)[None])
    return np.asarray(ramp.resize((resized, 1), Image.Resampling.NEAREST)).ravel()
