"""The eight EXIF orientations: reading one, and turning pixels and windows by it."""

import struct

import numpy as np

from dataservice_client.wire import Bytes

Window = tuple[int, int, int, int]

TAG = 0x0112
AS_IS = 1
EXIF_PREFIX = b"Exif\0\0"
# Whether to transpose, then to reverse the rows, then the columns.
_STEPS = {
    1: (False, False, False),
    2: (False, False, True),
    3: (False, True, True),
    4: (False, True, False),
    5: (True, False, False),
    6: (True, False, True),
    7: (True, True, True),
    8: (True, True, False),
}


def valid(value: object) -> int:
    return value if isinstance(value, int) and value in _STEPS else AS_IS


def from_exif(exif: bytes) -> int:
    """Return the orientation in an EXIF block. Pillow's parser would take thirty times as long as the JPEG header."""
    exif = exif.removeprefix(EXIF_PREFIX)
    order = "<" if exif.startswith(b"II") else ">"
    try:
        (directory,) = struct.unpack_from(order + "I", exif, 4)
        (count,) = struct.unpack_from(order + "H", exif, directory)
        for at in range(directory + 2, directory + 2 + 12 * count, 12):
            tag, kind = struct.unpack_from(order + "HH", exif, at)
            if tag == TAG:  # A short by the standard, but some cameras write a long.
                return valid(struct.unpack_from(order + ("I" if kind == 4 else "H"), exif, at + 8)[0])
    except struct.error:
        pass  # Broken metadata leaves the pixels sound.
    return AS_IS


def inverse(turn: int) -> int:
    return {6: 8, 8: 6}.get(turn, turn)


def size(before: tuple[int, int], turn: int) -> tuple[int, int]:
    return (before[1], before[0]) if _STEPS[turn][0] else before


def origin(window: Window, before: tuple[int, int], turn: int) -> tuple[slice, slice]:
    """Return the rows and columns, of an image of size `before`, that `turn` moves into `window`."""
    top, left, bottom, right = window
    height, width = size(before, turn)
    transposed, upside_down, mirrored = _STEPS[turn]
    rows = slice(height - bottom, height - top) if upside_down else slice(top, bottom)
    columns = slice(width - right, width - left) if mirrored else slice(left, right)
    return (columns, rows) if transposed else (rows, columns)


def apply(pixels: Bytes, turn: int) -> Bytes:
    if turn == AS_IS:
        return pixels
    import cv2  # Several times as fast as NumPy's strided copy, but not worth loading where nothing is turned.

    transposed, upside_down, mirrored = _STEPS[turn]
    turned = cv2.transpose(pixels) if transposed else pixels
    if upside_down or mirrored:
        turned = cv2.flip(turned, -1 if upside_down and mirrored else int(mirrored), turned if transposed else None)
    return np.asarray(turned, np.uint8)
