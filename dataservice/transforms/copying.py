"""Copies a view of a uint8 image: cropped, flipped, padded, and with its channels first if wanted."""

import numpy as np

from dataservice.transforms.compiling import inner
from dataservice.transforms.simd import BLOCK, mover, prefetch
from dataservice.transforms.view import CONSTANT, EDGE, REFLECT, Axis
from dataservice_client.wire import Bytes

SMALL_BYTES = 8192
"""The caller fetches images up to this size ahead, whole. Of larger ones, `copy` fetches rows ahead."""

_COPY, _MIRROR_GREY, _MIRROR_COLOUR, _SPLIT, _MIRROR_AND_SPLIT = range(5)
_move = mover((1, False, False), (1, True, False), (3, True, False), (3, False, True), (3, True, True))
_ROWS_AHEAD, _BAND = 6, 64


@inner
def padded(axis: Axis) -> bool:
    end = axis.offset + axis.step * (axis.size - 1)
    return min(axis.offset, end) < 0 or max(axis.offset, end) >= axis.extent


@inner
def _locate(axis: Axis, border: int, pixel: int) -> int:
    """Return the pixel of the image that a pixel of the view shows, or -1 for the fill."""
    at = axis.offset + axis.step * pixel
    if 0 <= at < axis.extent:
        return axis.start + at
    if border == CONSTANT:
        return -1
    if border == EDGE or axis.extent == 1:
        return axis.start + min(max(at, 0), axis.extent - 1)
    repeats = 0 if border == REFLECT else 1
    period = 2 * (axis.extent - 1 + repeats)
    at %= period
    return axis.start + min(at, period - repeats - at)


@inner
def _paint(fill: Bytes, pixels: int, planar: bool, out: Bytes, to: int) -> None:
    channels, grey = len(fill), True
    for channel in range(channels):
        grey &= fill[channel] == fill[0]
    planes, run = (1, pixels * channels) if grey else (channels, pixels)
    for channel in range(planes):
        value = fill[channel]
        if grey or planar:
            for i in range(run):
                out[np.uint64(to + channel * run + i)] = value
        else:
            for i in range(run):
                out[np.uint64(to + channel + i * channels)] = value


@inner
def copy(
    source: Bytes,
    start: int,
    pitch: int,
    channels: int,
    ys: Axis,
    xs: Axis,
    border: int,
    fill: Bytes,
    planar: bool,
    out: Bytes,
    to: int,
) -> None:
    """Write at `out[to]` a view of the image at `source[start]`, whose rows are `pitch` apart."""
    height, width, mirrored = ys.size, xs.size, xs.step < 0
    pixel_step, channel_step = (1, height * width) if planar else (channels, 1)
    if border == CONSTANT and (padded(ys) or padded(xs)):
        _paint(fill, height * width, planar, out, to)
    low = xs.offset - xs.extent + 1 if mirrored else -xs.offset
    low, high = min(max(low, 0), width), max(min(low + xs.extent, width), 0)  # The columns that are not padding.

    way, count = -1, high - low
    if not mirrored and (channels == 1 or not planar):
        way, count = _COPY, count * channels
    elif channels == 1:
        way = _MIRROR_GREY
    elif channels == 3:
        way = (_MIRROR_AND_SPLIT if mirrored else _SPLIT) if planar else _MIRROR_COLOUR
    if way < 0 or count < BLOCK:
        low = high = 0
    else:
        left = start + (xs.start + xs.offset + (1 - high if mirrored else low)) * channels
        for y in range(height):
            row = _locate(ys, border, y)
            if row >= 0:
                if height * pitch > SMALL_BYTES:
                    prefetch(source, left + (row + _ROWS_AHEAD * ys.step) * pitch, (high - low) * channels)
                _move(way, source, left + row * pitch, count, out, to + (y * width + low) * pixel_step, channel_step)

    # The other columns go a byte at a time, in bands of rows that stay in the cache.
    if border == CONSTANT and low < high:
        return
    for top in range(0, height, _BAND):
        for i in range(width - (high - low)):
            x = i if i < low else i + high - low
            column = _locate(xs, border, x)
            for y in range(top, min(top + _BAND, height) if column >= 0 else top):
                row = _locate(ys, border, y)
                read, write = start + row * pitch + column * channels, to + (y * width + x) * pixel_step
                if row >= 0 and channels == 3:  # A constant count is unrolled.
                    for channel in range(3):
                        out[np.uint64(write + channel * channel_step)] = source[np.uint64(read + channel)]
                elif row >= 0:
                    for channel in range(channels):
                        out[np.uint64(write + channel * channel_step)] = source[np.uint64(read + channel)]
