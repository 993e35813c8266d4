"""Makes a small JPEG of only the blocks under a window. It decodes to the same pixels, at a share of the cost."""

import struct
from typing import NamedTuple

import numpy as np

from dataservice.imaging import entropy
from dataservice.imaging.orientation import Window

_WORTHWHILE = 0.6  # The share of the units above the window's lower edge from which decoding them all is faster.
_NO_RESTARTS = b"\xff\xdd\x00\x04\x00\x00"
_DC_TABLES = b"".join(
    struct.pack(">HHB", 0xFFC4, 3 + len(entropy.DC_TABLE), number) + entropy.DC_TABLE for number in range(4)
)


class Layout(NamedTuple):
    """Where a JPEG's segments start."""

    frame: int
    scan: int
    huffman: list[int]
    restart: int
    """The number of units between restart markers, or 0."""


def crop(data: bytes, layout: Layout, window: Window, shrink: int) -> tuple[bytes, Window] | None:
    """Return a JPEG that covers `window` of a sequential one, and the window that it covers, in stored pixels.

    Returns None if that would save nothing, or the file is not one interleaved scan with its own tables.
    """
    frame, scan = layout.frame, layout.scan
    try:
        precision, height, width, count = struct.unpack_from(">BHHB", data, frame + 4)
        names, selectors = (data[scan + at : scan + 5 + 2 * count : 2] for at in (5, 6))
        if precision != 8 or count not in (1, 3) or data[scan + 4] != count:
            return None
        if names != data[frame + 10 : frame + 10 + 3 * count : 3]:
            return None
        # A lone component is not interleaved, whatever its factors say.
        factors = [divmod(data[frame + 11 + 3 * n], 16) for n in range(count)] if count > 1 else [(1, 1)]
        across, down = map(max, zip(*factors, strict=True))
        top, bottom = _units(window[0], window[2], height, down, shrink)
        left, right = _units(window[1], window[3], width, across, shrink)
        columns = -(-width // (8 * across))
        if (bottom - top) * (right - left) > _WORTHWHILE * bottom * columns:
            return None
        tables = _huffman_tables(data, layout.huffman)
        numbers = list(tables)
        blocks = [
            (component, numbers.index(selector >> 4), numbers.index(16 | selector & 15))
            for component, (selector, (h, v)) in enumerate(zip(selectors, factors, strict=True))
            for _ in range(h * v)
        ]
    except (IndexError, ValueError, ZeroDivisionError, struct.error):
        return None
    start = scan + 8 + 2 * count
    if start >= len(data) or not blocks:
        return None
    # A block grows by three bytes at most, where its DC difference is written anew.
    out = np.empty(len(data) + 3 * len(blocks) * (bottom - top) * (right - left) + 512, np.uint8)
    file, units = np.frombuffer(data, np.uint8), (top, left, bottom, right)
    size = entropy.cut(file, start, np.array([*tables.values()]), np.array(blocks), columns, layout.restart, units, out)
    if size < 0:
        return None
    covered = top * 8 * down, left * 8 * across, min(bottom * 8 * down, height), min(right * 8 * across, width)
    sides = struct.pack(">HH", covered[2] - covered[0], covered[3] - covered[1])
    header = data[: frame + 5], sides, data[frame + 9 : scan], _DC_TABLES, _NO_RESTARTS, data[scan:start]
    return b"".join((*header, out[:size].tobytes().replace(b"\xff", b"\xff\x00"), b"\xff\xd9")), covered


def _units(start: int, stop: int, side: int, factor: int, shrink: int) -> tuple[int, int]:
    """Return the units along one axis that the pixels from `start` to `stop` depend on.

    Subsampled chroma is interpolated from its neighbours. And libjpeg treats tiny images differently, so a cut has
    at least 16 decoded pixels each way.
    """
    margin = 2 * shrink if factor > 1 else 0
    stop = min(max(stop + margin, 16 * shrink), side)
    start = max(min(start - margin, stop - 16 * shrink), 0)
    return start // (8 * factor), -(-stop // (8 * factor))


def _huffman_tables(data: bytes, segments: list[int]) -> dict[int, int]:
    """Return where each table lies, by its class and number. Each is checked to lie within the file."""
    tables = {}
    for segment in segments:
        at, end = segment + 4, segment + 2 + (data[segment + 2] << 8 | data[segment + 3])
        while at < end:
            if data[at] & ~0x13:
                raise ValueError("not a Huffman table")
            tables[data[at]] = at + 1
            at += 17 + sum(data[at + 1 : at + 17])
        if at != end:
            raise ValueError("a Huffman table runs past its segment")
    return tables
