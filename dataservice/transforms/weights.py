"""The weights of Pillow's filters, along one axis."""

import math

import numpy as np
from numpy.typing import NDArray

from dataservice.hashing import Indices
from dataservice.transforms.compiling import inner
from dataservice.transforms.simd import NARROW_BITS, NARROW_TAPS, WIDE_BITS
from dataservice.transforms.view import BILINEAR, Axis

Taps = tuple[Indices, NDArray[np.int32]]
"""The first source pixel that each output pixel blends, and the table that `simd.blend` takes."""


@inner
def taps_for(before: Axis, resized: int, after: Axis, filter: int, antialias: bool) -> Taps:
    """Resize the view `before` to `resized` pixels, of which `after` is a view. Neither view may show padding."""
    firsts, weights = _weigh(before, resized, after, filter, antialias)
    return firsts, _quantize(weights)


@inner
def nearest(before: Axis, resized: int, after: Axis) -> Indices:
    """Return the source pixel nearest to each output pixel. The arguments are as for `taps_for`."""
    picks, origin, scale = np.empty(after.size, np.int64), after.start + after.offset, before.size / resized
    centre = scale / 2
    for pixel in range(max(origin, origin + after.step * (after.size - 1)) + 1):
        i = (pixel - origin) * after.step
        if 0 <= i < after.size:
            picks[i] = before.start + before.offset + before.step * min(int(centre), before.size - 1)
        centre += scale  # Pillow adds the scale up like this, and the rounding decides its ties.
    return picks


@inner
def _weigh(
    before: Axis, resized: int, after: Axis, filter: int, antialias: bool
) -> tuple[Indices, NDArray[np.float64]]:
    """Return each output pixel's first source pixel, and the weights from there on, as taps × outputs."""
    length, count = before.size, after.size
    scale = length / resized
    stretch = scale if antialias and scale > 1 else 1.0
    radius = (filter - 1) * stretch
    taps = min(math.ceil(2 * radius), length)
    firsts, weights, centres = np.empty(count, np.int64), np.empty((taps, count)), np.empty(count)
    origin = after.start + after.offset

    lowest = before.start + before.offset - (length - 1 if before.step < 0 else 0)
    for i in range(count):
        centre = (origin + after.step * i + 0.5) * scale
        centre = length - centre if before.step < 0 else centre
        first = min(max(int(centre - radius + 0.5), 0), length - taps)
        firsts[i], centres[i] = lowest + first, centre - first - 0.5
    totals, shrink = np.empty(count), 1 / stretch
    sharpness = -0.5 if antialias else -0.75  # Pillow's cubic, or that of torch and OpenCV.
    for tap in range(taps):
        for i in range(count):
            x = abs(tap - centres[i]) * shrink
            if filter == BILINEAR:
                weight = 1 - x if x < 1 else 0.0
            elif x < 1:
                weight = ((sharpness + 2) * x - (sharpness + 3)) * x * x + 1
            else:
                weight = (((x - 5) * x + 8) * x - 4) * sharpness if x < 2 else 0.0
            weights[tap, i] = weight
            totals[i] = totals[i] + weight if tap else weight
    if not antialias:  # Taps past an edge repeat it. Pillow drops them, and scales up the rest.
        for i in range(count):
            weights[0 if 2 * centres[i] < taps - 1 else taps - 1, i] += 1 - totals[i]
        return firsts, weights
    for i in range(count):
        totals[i] = 1 / totals[i]
    for tap in range(taps):
        for i in range(count):
            weights[tap, i] *= totals[i]
    return firsts, weights


@inner
def _quantize(weights: NDArray[np.float64]) -> NDArray[np.int32]:
    """Return a row of starting sums, and then the weights as integers. `weights` is used up."""
    taps, count = weights.shape
    narrow = taps <= NARROW_TAPS
    one, repeat = (1 << NARROW_BITS, 0x10001) if narrow else (1 << WIDE_BITS, 1)
    # Half a level rounds. Narrow sums also get back their 128 levels, and the half step that each product drops.
    start = (257 << (NARROW_BITS - 9)) + taps // 2 if narrow else one // 2
    table = np.empty((taps + 1, count), np.int32)
    for i in range(count):
        table[0, i] = start * repeat
    for tap in range(taps):
        for i in range(count):
            weight = np.floor(weights[tap, i] * one + 0.5)
            table[tap + 1, i] = (int(weight) & (0xFFFF if narrow else -1)) * repeat
            if tap + 1 < taps:  # Passing the rounding error on keeps the sum at exactly one.
                weights[tap + 1, i] += weights[tap, i] - weight * (1 / one)
    return table
