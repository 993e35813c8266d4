"""The compiled pass over a batch of uint8 images. Importing this module loads it from the cache, or compiles it."""

import numpy as np
from numba import types

from dataservice.hashing import Indices
from dataservice.transforms import compiling, copying, resample, simd, view, weights
from dataservice.transforms.compiling import entry, given, inner
from dataservice.transforms.view import NEAREST, NO_FILTER, Axis
from dataservice_client.wire import Bytes

_reach = inner(view.reach)
_INT, _FLAG, _SIZES, _VIEW = types.int64, types.boolean, given(types.int64, 2), given(types.int64, 3)


@inner
def _axes(table: Indices, row: int) -> tuple[Axis, Axis]:
    y = Axis(table[0, 0, row], table[1, 0, row], table[2, 0, row], table[3, 0, row], table[4, 0, row])
    x = Axis(table[0, 1, row], table[1, 1, row], table[2, 1, row], table[3, 1, row], table[4, 1, row])
    return y, x


@inner
def _shown(axis: Axis, border: int) -> Axis:
    """Return a plain view of the part of the region that `axis` needs."""
    low, high = _reach(axis, border)
    return Axis(axis.start, axis.extent, low, 1, high - low)


@inner
def _region(ys: Axis, xs: Axis, start: int, pitch: int, channels: int) -> resample.Rows:
    """Return the bytes that a plain view shows of the image at `start`."""
    corner = start + (ys.start + ys.offset) * pitch + (xs.start + xs.offset) * channels
    return resample.Rows(corner, pitch, xs.size * channels, ys.size)


@entry(
    *(given(types.uint8), given(types.int64), _INT, _INT, _SIZES),
    *(_VIEW, _INT, _SIZES, _INT, _FLAG, _VIEW, _INT),
    *(given(types.uint8, 2), _FLAG, types.uint8[::1]),
    uses=(compiling, copying, resample, simd, view, weights),
)
def render(
    buffer: Bytes,
    offsets: Indices,
    channels: int,
    first: int,
    sizes: Indices,
    before: Indices,
    border_before: int,
    resized: Indices,
    filter: int,
    antialias: bool,
    after: Indices,
    border_after: int,
    fills: Bytes,
    planar: bool,
    out: Bytes,
) -> None:
    """Write the rows of a `Layout` from `first` on, one for each offset, end to end into `out`."""
    # Numba compiles a function once more for each literal that it is passed, so these two are computed.
    zero, interleaved = first * 0, first < 0
    end = zero
    for i in range(len(offsets)):
        row, following = first + i, min(i + 1, len(offsets) - 1)
        source, start, pitch = buffer, offsets[i], sizes[1, row] * channels
        if start < 0 or start > len(buffer) - sizes[0, row] * pitch:
            raise ValueError("an image lies outside the buffer")
        (ys, xs), (out_ys, out_xs) = _axes(before, row), _axes(after, row)
        to, end = end, end + out_ys.size * out_xs.size * channels
        if filter == NO_FILTER:
            if sizes[0, row] * pitch <= copying.SMALL_BYTES:
                simd.prefetch(buffer, offsets[following], sizes[0, row] * pitch)
            copying.copy(source, start, pitch, channels, ys, xs, border_before, fills[0], planar, out, to)
            continue

        next_ys, next_xs = _axes(before, first + following)
        next_ys, next_xs = _shown(next_ys, border_before), _shown(next_xs, border_before)
        upcoming = _region(next_ys, next_xs, offsets[following], sizes[1, first + following] * channels, channels)

        # A row that really shows padding, before or after its resizing, goes through a copy on that side.
        if copying.padded(ys) or copying.padded(xs):
            padded = np.empty(ys.size * xs.size * channels, np.uint8)
            copying.copy(source, start, pitch, channels, ys, xs, border_before, fills[0], interleaved, padded, zero)
            source, start, pitch = padded, zero, xs.size * channels
            ys, xs = Axis(0, ys.size, 0, 1, ys.size), Axis(0, xs.size, 0, 1, xs.size)
        direct = not (copying.padded(out_ys) or copying.padded(out_xs))
        new_ys, new_xs = (out_ys, out_xs) if direct else (_shown(out_ys, border_after), _shown(out_xs, border_after))
        part, at, split = out, to, planar
        if not direct:
            part, at, split = np.empty(new_ys.size * new_xs.size * channels, np.uint8), zero, interleaved
        if filter == NEAREST:
            rows, columns = weights.nearest(ys, resized[0, row], new_ys), weights.nearest(xs, resized[1, row], new_xs)
            copying.pick(source, start, pitch, channels, rows, columns, split, part, at)
        else:
            down = weights.taps_for(ys, resized[0, row], new_ys, filter, antialias)
            across = weights.taps_for(xs, resized[1, row], new_xs, filter, antialias)
            resample.resample(source, start, pitch, channels, down, across, split, part, at, upcoming)
        if not direct:
            source, pitch = part, new_xs.size * channels
            start = -_region(new_ys, new_xs, zero, pitch, channels).start
            copying.copy(source, start, pitch, channels, out_ys, out_xs, border_after, fills[1], planar, out, to)
