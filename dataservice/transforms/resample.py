"""Resizes uint8 images as Pillow does: across, then down, rounding to bytes in between.

Vectors can only blend whole rows. So the pass across takes a strip of LANES rows, transposes it, blends what were
columns, and transposes the result back. Where each blended column is put gives the flip and the layout for free.
"""

import numpy as np
from numpy.typing import NDArray

from dataservice.hashing import Indices
from dataservice.transforms.compiling import inner
from dataservice.transforms.simd import BLOCK, LANES, blend, prefetch, transpose
from dataservice_client.wire import Bytes

Table = NDArray[np.int32]


@inner
def _whole_vectors(count: int) -> int:
    return (count + LANES - 1) // LANES * LANES


@inner
def resample(
    source: Bytes,
    start: int,
    pitch: int,
    channels: int,
    tops: Indices,
    down: Table,
    lefts: Indices,
    across: Table,
    planar: bool,
    out: Bytes,
    to: int,
    upcoming: tuple[int, int, int],
) -> None:
    """Write at `out[to]` the image at `source[start]`, whose rows are `pitch` apart, blended by the two tables.

    `upcoming` is the start, pitch and row length of what will be read next from `source`.
    """
    height, width, taps_down, taps_across = len(tops), len(lefts), len(down) - 1, len(across) - 1
    top, left = min(tops[0], tops[-1]), min(lefts[0], lefts[-1])
    rows = max(tops[0], tops[-1]) + taps_down - top
    span = (max(lefts[0], lefts[-1]) + taps_across - left) * channels
    start += top * pitch + left * channels
    planes, run = (channels, width) if planar else (1, width * channels)
    pixel = channels * LANES
    pixel_step, spacing = (LANES, width) if planar else (pixel, 1)
    line = _whole_vectors(width * channels)

    # The scratch holds a transposed strip, its blended columns, every row at its new width, and one spare vector.
    scratch = np.empty((max(span, BLOCK) + line + 3) * LANES + max(rows, LANES) * line, np.uint8)
    columns = -np.int64(scratch.ctypes.data) % LANES
    blended = columns + max(span, BLOCK) * LANES
    resized = blended + line * LANES
    spare = resized + max(rows, LANES) * line

    done = written = 0
    while done < rows:
        first = max(min(done, rows - LANES), 0)  # The last strip overlaps the one before it.
        strip = start + first * pitch
        if strip + (LANES - 1) * pitch + max(span, BLOCK) <= len(source):
            for column in range(0, span, BLOCK):
                column = max(min(column, span - BLOCK), 0)
                transpose(source, strip + column, pitch, scratch, columns + column * LANES, LANES)
        else:
            for row in range(min(rows, LANES)):
                for column in range(span):
                    scratch[np.uint64(columns + column * LANES + row)] = source[np.uint64(strip + row * pitch + column)]
        done = first + LANES

        # The next strip is fetched from memory, a little at each step, while this one is blended.
        ahead, ahead_pitch, ahead_span = (strip + LANES * pitch, pitch, span) if done < rows else upcoming
        ahead_rows = min(rows - done, LANES) if done < rows else LANES
        fetches, fetched = (ahead_span // LANES + 2) * ahead_rows // width + 1, 0
        for x in range(width):
            for _ in range(fetches if ahead_rows else 0):
                prefetch(source, ahead + fetched)
                fetched += LANES
                if fetched >= ahead_span + LANES:
                    ahead, fetched, ahead_rows = ahead + ahead_pitch, 0, ahead_rows - 1
                    if not ahead_rows:
                        break
            read, write = columns + (lefts[x] - left) * pixel, blended + x * pixel_step
            blend(scratch, read, pixel, pixel, across, x, width, taps_across, scratch, write, spacing)

        for column in range(0, line, LANES):
            for row in range(0, min(rows, LANES), BLOCK):
                read, write = blended + column * LANES + row, resized + (first + row) * line + column
                transpose(scratch, read, LANES, scratch, write, line)

        while written < height:
            y = written if tops[0] <= tops[-1] else height - 1 - written
            if tops[y] - top + taps_down > done:
                break
            written += 1
            for plane in range(planes):
                row, out_row = resized + (tops[y] - top) * line + plane * run, to + (plane * height + y) * run
                if run >= LANES:
                    blend(scratch, row, line, run, down, y, height, taps_down, out, out_row, 1)
                else:
                    blend(scratch, row, line, LANES, down, y, height, taps_down, scratch, spare, 1)
                    for column in range(run):
                        out[np.uint64(out_row + column)] = scratch[np.uint64(spare + column)]
