"""Crops, flips, padding and resizing as arithmetic on coordinates, for a whole batch at once. No pixel is touched."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dataservice.hashing import Indices

CONSTANT, EDGE, REFLECT, SYMMETRIC = range(4)
BORDERS = ("constant", "edge", "reflect", "symmetric")

NO_FILTER, NEAREST, BILINEAR, BICUBIC = range(4)
"""From BILINEAR on, a filter reaches `filter - 1` pixels to each side."""


class Axis(NamedTuple):
    """One axis of one image's view.

    Pixel i of the view's `size` is pixel `offset + step * i` of a region, which is the `extent` pixels of the image
    from `start`. What falls outside the region is padding.
    """

    start: int
    extent: int
    offset: int
    step: int
    size: int


def reach(axis: Axis, border: int) -> tuple[int, int]:
    """Return a range of the region, never empty, that holds every pixel that the view shows."""
    end = axis.offset + axis.step * (axis.size - 1)
    low, high, last = min(axis.offset, end), max(axis.offset, end), axis.extent - 1
    if border >= REFLECT:
        low, high = min(low, 2 * last - high), max(high, -low)
    return min(max(low, 0), last), min(max(high, 0), last) + 1


class View:
    """What is left of each image after any crops and flips and one padding. Amounts are 2×B or 2×1: y, then x."""

    def __init__(self, sizes: Indices) -> None:
        self.table = np.zeros((len(Axis._fields), *sizes.shape), np.int64)
        self.start, self.extent, self.offset, self.step, self.size = (self.table[i] for i in range(len(self.table)))
        self.extent[...] = self.size[...] = sizes
        self.step[...] = 1
        self.border = CONSTANT
        self.fill: tuple[float, ...] = (0,)

    def axes(self, row: int) -> tuple[Axis, Axis]:
        y, x = self.table[:, :, row].T.tolist()
        return Axis(*y), Axis(*x)

    def crop(self, corner: Indices, size: Indices) -> None:
        """Keep `size` pixels from `corner`. They may lie outside the image only after `surround`."""
        self.offset += self.step * corner
        self.size[...] = size

    def flip(self, axis: int, chosen: NDArray[np.bool_]) -> None:
        step = self.step[axis]
        turned = step * chosen
        self.offset[axis] += turned * (self.size[axis] - 1)
        step -= 2 * turned

    def surround(self, border: int, fill: tuple[float, ...]) -> None:
        """Put endless padding around what is visible now."""
        offset = (self.size - 1) * (self.step < 0)
        np.subtract(self.offset, offset, out=self.start)
        self.extent[...] = self.size
        self.offset[...] = offset
        self.border, self.fill = border, fill


class Layout:
    """One pass over a batch: a view of the images and, if they are then resized, a view of the result."""

    def __init__(self, sizes: Indices) -> None:
        self.sizes = self.resized = sizes
        self.before = self.view = View(sizes)
        self.filter = NO_FILTER
        self.antialias = True

    def resize(self, sizes: Indices, filter: int, antialias: bool) -> None:
        self.resized = np.empty_like(self.sizes)
        self.resized[...] = sizes
        self.view = View(self.resized)
        self.filter, self.antialias = filter, antialias


def first_row(wrong: NDArray[Any]) -> int:
    """Return the first row for which `wrong`, which is 2×B or B, holds."""
    return int(np.atleast_2d(wrong).any(0).argmax())
