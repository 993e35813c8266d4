"""Copies a view of a uint8 image: cropped, flipped, padded, and with its channels first if wanted."""

import numpy as np

from dataservice.transforms.compiling import inner
from dataservice.transforms.simd import BLOCK, mover
from dataservice.transforms.view import CONSTANT, EDGE, REFLECT, Axis
from dataservice_client.wire import Bytes

_move, _mirror_grey, _mirror_colour = mover(1, False, False), mover(1, True, False), mover(3, True, False)
_move_colour, _split, _mirror_and_split = mover(3, False, False), mover(3, False, True), mover(3, True, True)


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
    height, width = ys.size, xs.size
    pixel_step, channel_step = (1, height * width) if planar else (channels, 1)
    low = -xs.offset if xs.step > 0 else xs.offset - xs.extent + 1
    low, high = max(low, 0), min(low + xs.extent, width)  # The columns that are not padding.
    if high - low < BLOCK or not (channels == 1 or channels == 3):
        low = high = 0
    mirrored = xs.step < 0
    for y in range(height):
        row, out_row = _locate(ys, border, y), to + y * width * pixel_step
        skip_from, skip_to = (low, high) if row >= 0 else (0, 0)
        for x in range(skip_from, skip_to, BLOCK):
            x = min(x, high - BLOCK)
            read = start + row * pitch + (xs.start + xs.offset + (-x - BLOCK + 1 if mirrored else x)) * channels
            write = out_row + x * pixel_step
            if channels == 1:
                (_mirror_grey(source, read, out, write, 0) if mirrored else _move(source, read, out, write, 0))
            elif planar and mirrored:
                _mirror_and_split(source, read, out, write, channel_step)
            elif planar:
                _split(source, read, out, write, channel_step)
            elif mirrored:
                _mirror_colour(source, read, out, write, 0)
            else:
                _move_colour(source, read, out, write, 0)
        for i in range(width - (skip_to - skip_from)):
            x = i if i < skip_from else i + skip_to - skip_from
            column = _locate(xs, border, x) if row >= 0 else -1
            read, write = start + row * pitch + column * channels, out_row + x * pixel_step
            for channel in range(channels):
                value = source[np.uint64(read + channel)] if column >= 0 else fill[channel]
                out[np.uint64(write + channel * channel_step)] = value
