"""Resizes uint8 images as Pillow does: across, then down, rounding to bytes in between.

Vectors can only blend whole rows. So the pass across takes a strip of LANES rows, transposes it, blends what were
columns, and transposes the result back. Where each blended column is put gives the flip and the layout for free.
"""

from typing import NamedTuple

import numpy as np

from dataservice.transforms.compiling import inlined, inner
from dataservice.transforms.simd import BLOCK, LANES, blend, prefetch, transpose
from dataservice.transforms.weights import Taps
from dataservice_client.wire import Bytes


class Rows(NamedTuple):
    """Rows of bytes in a flat array: `height` of them, each `span` long, and `pitch` apart from `start`."""

    start: int
    pitch: int
    span: int
    height: int


@inlined
def _transpose_strip(source: Bytes, strip: Rows, out: Bytes, to: int) -> None:
    """Write each column of the strip's first LANES rows as one vector. Lanes past its last row hold anything."""
    start, pitch, span, height = strip
    if start + (LANES - 1) * pitch + max(span, BLOCK) <= len(source):
        for column in range(0, span, BLOCK):
            column = max(min(column, span - BLOCK), 0)
            transpose(source, start + column, pitch, out, to + column * LANES, LANES)
    else:  # Whole blocks would reach past the end of the source.
        for row in range(min(height, LANES)):
            for column in range(span):
                out[np.uint64(to + column * LANES + row)] = source[np.uint64(start + row * pitch + column)]


@inner
def resample(
    source: Bytes,
    start: int,
    pitch: int,
    channels: int,
    down: Taps,
    across: Taps,
    planar: bool,
    out: Bytes,
    to: int,
    upcoming: Rows,
) -> None:
    """Write at `out[to]` the image at `source[start]`, whose rows are `pitch` apart, blended along each axis.

    `upcoming` is what the next call will read from `source`.
    """
    (tops, down_table), (lefts, across_table) = down, across
    height, width, taps_down, taps_across = len(tops), len(lefts), len(down_table) - 1, len(across_table) - 1
    top, left = min(tops[0], tops[-1]), min(lefts[0], lefts[-1])
    rows = max(tops[0], tops[-1]) + taps_down - top
    span = (max(lefts[0], lefts[-1]) + taps_across - left) * channels
    start += top * pitch + left * channels
    planes, run = (channels, width) if planar else (1, width * channels)
    pixel = channels * LANES
    pixel_step, spacing = (LANES, width) if planar else (pixel, 1)
    line = (width * channels + LANES - 1) // LANES * LANES

    # The scratch holds a transposed strip, its blended columns, every row at its new width, and one spare vector.
    scratch = np.empty((max(span, BLOCK) + line + 2) * LANES + max(rows, LANES) * line, np.uint8)
    columns = -np.int64(scratch.ctypes.data) % LANES
    blended = columns + max(span, BLOCK) * LANES
    resized = blended + line * LANES
    spare = resized + max(rows, LANES) * line

    done = written = 0
    while done < rows:
        first = max(min(done, rows - LANES), 0)  # The last strip overlaps the one before it.
        done = first + LANES
        _transpose_strip(source, Rows(start + first * pitch, pitch, span, rows - first), scratch, int(columns))

        # The hardware cannot follow so many rows at once, so the next strip is asked for while this one is blended.
        ahead = Rows(start + done * pitch, pitch, span, rows - done) if done < rows else upcoming
        fetched = 0
        for x in range(width):
            while fetched < ahead.height and fetched * width < (x + 1) * LANES:
                prefetch(source, ahead.start + fetched * ahead.pitch, ahead.span)
                fetched += 1
            read, write = columns + (lefts[x] - left) * pixel, blended + x * pixel_step
            blend(scratch, read, pixel, pixel, across_table, x, width, taps_across, scratch, write, spacing)

        for column in range(0, line, LANES):
            for row in range(0, min(rows, LANES), BLOCK):
                read, write = blended + column * LANES + row, resized + (first + row) * line + column
                transpose(scratch, read, LANES, scratch, write, line)

        # The pass down takes each output row as soon as its taps are ready, while they are still in the cache.
        while written < height:
            y = written if tops[0] <= tops[-1] else height - 1 - written
            if tops[y] - top + taps_down > done:
                break
            written += 1
            for plane in range(planes):
                read, write = resized + (tops[y] - top) * line + plane * run, to + (plane * height + y) * run
                if run >= LANES:
                    blend(scratch, read, line, run, down_table, y, height, taps_down, out, write, 1)
                else:
                    blend(scratch, read, line, LANES, down_table, y, height, taps_down, scratch, spare, 1)
                    for column in range(run):
                        out[np.uint64(write + column)] = scratch[np.uint64(spare + column)]
