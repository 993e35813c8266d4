"""Copies pixels of a uint8 image without blending: cropped, flipped, padded or picked, and split into planes."""

import numpy as np

from dataservice.hashing import Indices
from dataservice.transforms.compiling import inlined, inner
from dataservice.transforms.simd import BLOCK, WORD, copy_bytes, copy_word, mover, prefetch
from dataservice.transforms.view import CONSTANT, EDGE, REFLECT, Axis
from dataservice_client.wire import Bytes

SMALL_BYTES = 8192
"""The caller fetches images up to this size ahead, whole. Of larger ones, `copy` fetches rows ahead."""

_COPY, _MIRROR_GREY, _MIRROR_COLOUR, _SPLIT, _MIRROR_AND_SPLIT = range(5)
_move = mover((1, False, False), (1, True, False), (3, True, False), (3, False, True), (3, True, True))
_ROWS_AHEAD, _BAND = 6, 64
_LIBRARY_ROW, _LONG_ROW = 512, 2048  # Bytes from which memcpy is fastest, and from which the CPU fetches ahead itself.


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


@inlined
def _paint(fill: Bytes, count: int, out: Bytes, to: int, plane: int) -> None:
    """Fill `count` pixels from `out[to]`. Their channels are `plane` apart, which is 1 if they are interleaved."""
    channels = len(fill)
    if plane > 1 or channels == 1:
        for channel in range(channels):
            value = fill[channel]
            for i in range(count):
                out[np.uint64(to + channel * plane + i)] = value
    elif channels == 3 and fill[0] == fill[1] == fill[2]:
        value = fill[0]
        for i in range(3 * count):
            out[np.uint64(to + i)] = value
    else:
        for i in range(count):
            for channel in range(channels):
                out[np.uint64(to + i * channels + channel)] = fill[channel]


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
    low = xs.offset - xs.extent + 1 if mirrored else -xs.offset
    low, high = min(max(low, 0), width), max(min(low + xs.extent, width), 0)  # The columns that are not padding.
    if border == CONSTANT and (padded(ys) or padded(xs)):
        # A small image is painted all over, and a large one between the end of each shown row and the next.
        painted = 0
        for y in range(height if height * width * channels > SMALL_BYTES and low < high else 0):
            if _locate(ys, border, y) >= 0:
                _paint(fill, y * width + low - painted, out, to + painted * pixel_step, channel_step)
                painted = y * width + high
        _paint(fill, height * width - painted, out, to + painted * pixel_step, channel_step)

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
        streams = way == _COPY and (count >= _LONG_ROW or count * ys.step == pitch)
        for y in range(height):
            row = _locate(ys, border, y)
            if row >= 0:
                read, write = left + row * pitch, to + (y * width + low) * pixel_step
                if height * pitch > SMALL_BYTES and not streams:
                    prefetch(source, read + _ROWS_AHEAD * ys.step * pitch, (high - low) * channels)
                if way == _COPY and count >= _LIBRARY_ROW:
                    copy_bytes(source, read, count, out, write)
                else:
                    _move(way, source, read, count, out, write, channel_step)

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


@inner
def pick(
    source: Bytes, start: int, pitch: int, channels: int, ys: Indices, xs: Indices, planar: bool, out: Bytes, to: int
) -> None:
    """Write at `out[to]` the rows `ys` and columns `xs`, each in rising or falling order, of the image at `start`."""
    height, width = len(ys), len(xs)
    pixel_step, channel_step = (1, height * width) if planar else (channels, 1)
    left, right = min(xs[0], xs[-1]) * channels, max(xs[0], xs[-1]) * channels
    for y in range(height):
        read, write = start + ys[y] * pitch, to + y * width * pixel_step
        if right - left < width * WORD * 4:  # Otherwise most of the row would be fetched for nothing.
            prefetch(source, start + ys[min(y + _ROWS_AHEAD, height - 1)] * pitch + left, right - left)
        # A pixel travels as a word, whose excess the next pixel overwrites. The last few go a byte at a time.
        words = 0
        if not planar and 1 < channels <= WORD and read + right + WORD <= len(source):
            words = max(width - (WORD - 1) // channels, 0)
        for x in range(words):
            copy_word(source, read + xs[np.uint64(x)] * channels, out, write + x * channels)
        for channel in range(channels):
            for x in range(words, width):
                value = source[np.uint64(read + channel + xs[np.uint64(x)] * channels)]
                out[np.uint64(write + channel * channel_step + x * pixel_step)] = value
