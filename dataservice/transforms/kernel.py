"""The compiled pass over a batch of uint8 images. Importing this module loads it from the cache, or compiles it."""

import numpy as np
from numba import types

from dataservice.hashing import Indices
from dataservice.transforms import compiling, copying, resample, simd, view, weights
from dataservice.transforms.compiling import entry, given, inner
from dataservice.transforms.view import NO_FILTER, Axis
from dataservice_client.wire import Bytes

_reach = inner(view.reach)
_INT, _FLAG, _SIZES, _VIEW = types.int64, types.boolean, given(types.int64, 2), given(types.int64, 3)


@inner
def _axis(table: Indices, axis: int, row: int) -> Axis:
    return Axis(table[0, axis, row], table[1, axis, row], table[2, axis, row], table[3, axis, row], table[4, axis, row])


@inner
def _shown(axis: Axis, border: int) -> Axis:
    """Return a plain view of the part of the region that `axis` needs."""
    low, high = _reach(axis, border)
    return Axis(axis.start, axis.extent, low, 1, high - low)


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
    to = np.int64(0)
    vertical, horizontal = np.int64(0), np.int64(1)
    for i in range(len(offsets)):
        row = first + i
        source, start, pitch = buffer, offsets[i], sizes[1, row] * channels
        if start < 0 or start > len(buffer) - sizes[0, row] * pitch:
            raise ValueError("an image lies outside the buffer")
        ys, xs = _axis(before, vertical, row), _axis(before, horizontal, row)
        out_ys, out_xs = _axis(after, vertical, row), _axis(after, horizontal, row)
        if filter == NO_FILTER:
            if i + 1 < len(offsets) and sizes[0, row] * pitch <= copying.SMALL_BYTES:
                for byte in range(0, sizes[0, row] * pitch + simd.LANES, simd.LANES):
                    simd.prefetch(buffer, offsets[i + 1] + byte)
            copying.copy(source, start, pitch, channels, ys, xs, border_before, fills[0], planar, out, to)
            to += ys.size * xs.size * channels
            continue
        zero, no = np.int64(0), np.bool_(False)
        upcoming = (zero, zero, zero)
        if i + 1 < len(offsets):
            next_ys = _shown(_axis(before, vertical, row + 1), border_before)
            next_xs = _shown(_axis(before, horizontal, row + 1), border_before)
            next_pitch = sizes[1, row + 1] * channels
            corner = (next_ys.start + next_ys.offset) * next_pitch + (next_xs.start + next_xs.offset) * channels
            upcoming = (offsets[i + 1] + corner, next_pitch, next_xs.size * channels)
        if copying.padded(ys) or copying.padded(xs):
            padded = np.empty(ys.size * xs.size * channels, np.uint8)
            copying.copy(source, start, pitch, channels, ys, xs, border_before, fills[0], no, padded, zero)
            source, start, pitch = padded, zero, xs.size * channels
            ys, xs = Axis(0, ys.size, 0, 1, ys.size), Axis(0, xs.size, 0, 1, xs.size)
        pads = copying.padded(out_ys) or copying.padded(out_xs)
        new_ys, new_xs, target = out_ys, out_xs, out
        if pads:
            new_ys, new_xs = _shown(out_ys, border_after), _shown(out_xs, border_after)
            target = np.empty(new_ys.size * new_xs.size * channels, np.uint8)
        tops, down = weights.weigh(ys, resized[0, row], new_ys, filter, antialias)
        lefts, across = weights.weigh(xs, resized[1, row], new_xs, filter, antialias)
        resample.resample(
            source,
            start,
            pitch,
            channels,
            tops,
            weights.quantize(down),
            lefts,
            weights.quantize(across),
            planar and not pads,
            target,
            zero if pads else to,
            upcoming,
        )
        if pads:
            source, pitch = target, new_xs.size * channels
            start = -(new_ys.start + new_ys.offset) * pitch - (new_xs.start + new_xs.offset) * channels
            copying.copy(source, start, pitch, channels, out_ys, out_xs, border_after, fills[1], planar, out, to)
        to += out_ys.size * out_xs.size * channels
