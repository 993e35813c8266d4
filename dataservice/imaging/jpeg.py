"""JPEG: the header read by hand, since it is read for every sample, and the pixels by libjpeg-turbo."""

import re

import numpy as np
import simplejpeg

from dataservice.imaging import orientation, raster
from dataservice.imaging.orientation import Window
from dataservice_client.errors import DecodeError
from dataservice_client.wire import Bytes

MAGIC = b"\xff\xd8\xff"
_END = b"\xff\xd9"
_HUFFMAN, _SCAN, _RESTART, _EXIF = 0xC4, 0xDA, 0xDD, 0xE1
_FRAMES = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_SEQUENTIAL = (0xC0, 0xC1)
_CROPPED_FROM_BYTES = 12_000  # Setting up a crop takes as long as decoding a few kilobytes.
_WITHOUT_LENGTH = frozenset((0x00, 0x01, *range(0xD0, 0xDA)))

# What libjpeg says where it goes on with invented pixels.
_TRUNCATED = re.compile("premature end", re.IGNORECASE)
_CORRUPT = re.compile("bad Huffman code|bad arithmetic code|instead of RST")
_LEFT_OVER = re.compile(r"(\d+) extraneous bytes")
_SLACK_BYTES = 16  # Some encoders leave a few bytes after their last block.
# Compressed data for whatever a decoder still lacks, also after each of the restart markers that it may wait for.
_NOISE = b"".join(bytes(range(37, 255, 7)) * 4 + bytes((0xFF, restart)) for restart in (*range(0xD0, 0xD8), 0xD0))


class Jpeg:
    to_stored = orientation.AS_IS

    def __init__(self, data: bytes, min_side: int | None) -> None:
        self._data = data
        self._has_stray_bytes = False
        self._huffman: list[int] = []
        frame = turn = self._restart = 0
        at = 2
        try:
            while True:
                if data[at] != 0xFF:
                    self._has_stray_bytes = True
                    at = data.index(0xFF, at)
                marker = data[at + 1]
                if marker == _SCAN:
                    break
                if marker == 0xFF or marker in _WITHOUT_LENGTH:
                    at += 1 if marker == 0xFF else 2
                    continue
                end = at + 2 + (data[at + 2] << 8 | data[at + 3])
                if marker in _FRAMES:
                    frame = frame or at
                elif marker == _HUFFMAN:
                    self._huffman.append(at)
                elif marker == _RESTART:
                    self._restart = data[at + 4] << 8 | data[at + 5]
                elif marker == _EXIF and not turn and data.startswith(orientation.EXIF_PREFIX, at + 4):
                    turn = orientation.from_exif(data[at + 10 : end])
                at = end
            height, width = data[frame + 5] << 8 | data[frame + 6], data[frame + 7] << 8 | data[frame + 8]
        except (IndexError, ValueError):
            raise DecodeError(f"the JPEG is truncated: its {len(data)} bytes end inside the header") from None
        if not frame:
            raise DecodeError("the JPEG is damaged: it has no frame header")
        raster.check_size(height, width)
        shrink = 1
        while min_side and shrink < 8 and min(height, width) // (2 * shrink) >= max(min_side, 1):
            shrink *= 2
        self._frame, self._scan, self._height, self._shrink = frame, at, height, shrink
        self.to_upright = turn or orientation.AS_IS
        self.size = -(-height // shrink), -(-width // shrink)

    def decode(self) -> Bytes:
        pixels = np.empty((*self.size, 3), np.uint8)
        try:
            return _turbo(self._data, pixels, strict=True)
        except (ValueError, KeyError) as error:  # KeyError: a chroma layout that simplejpeg has no name for.
            complaint = str(error)
        end = self._data.find(_END, self._scan)
        if end < 0 or _TRUNCATED.search(complaint):
            raise DecodeError(f"the JPEG is truncated: its {len(self._data)} bytes end before the image does")
        if _CORRUPT.search(complaint) or self._finished_early(complaint, end):
            raise DecodeError(f"the JPEG is damaged: {complaint}")
        # The complaint is harmless, but only the first is heard. A whole image ignores bytes put before its end
        # marker, and one that was cut short takes them for pixels.
        self._lenient(self._data, pixels)
        if not np.array_equal(pixels, self._lenient(self._data[:end] + _NOISE + _END, np.empty_like(pixels))):
            raise DecodeError("the JPEG is truncated: its end marker comes before the image is complete")
        return pixels

    def decode_window(self, window: Window) -> Bytes:
        """Return an array of the whole size in which at least `window` is decoded."""
        pixels, shrink = np.empty((*self.size, 3), np.uint8), self._shrink
        is_sequential = self._data[self._frame + 1] in _SEQUENTIAL
        if is_sequential and len(self._data) - self._scan >= _CROPPED_FROM_BYTES:
            from dataservice.imaging import cropping  # It loads Numba, which whole decodes do without.

            layout = cropping.Layout(self._frame, self._scan, self._huffman, self._restart)
            stored = window[0] * shrink, window[1] * shrink, window[2] * shrink, window[3] * shrink
            if cropped := cropping.crop(self._data, layout, stored, shrink):
                top, left, bottom, right = (-(-edge // shrink) for edge in cropped[1])
                pixels[top:bottom, left:right] = self._lenient(
                    cropped[0], np.empty((bottom - top, right - left, 3), "u1")
                )
                return pixels
        # A decoder stops at the height in the frame header, so it gets a copy with a lower one. Chroma is interpolated
        # from the rows below, and an unfinished progressive image is smoothed with the blocks below. Under 16 rows,
        # two scales could give one size.
        rows = max(window[2] + (2 if is_sequential else 128 // shrink), 16)
        if rows * shrink >= self._height:
            return self._lenient(self._data, pixels)
        lowered = bytearray(self._data)
        lowered[self._frame + 5 : self._frame + 7] = (rows * shrink).to_bytes(2)
        self._lenient(lowered, pixels[:rows])
        return pixels

    def _finished_early(self, complaint: str, end: int) -> bool:
        """Whether the image was complete while real data remained, so that the decoder must have lost its place."""
        left_over = _LEFT_OVER.search(complaint)
        if not left_over or self._has_stray_bytes or int(left_over[1]) <= _SLACK_BYTES:
            return False
        padding = self._data[end - int(left_over[1]) + _SLACK_BYTES : end]
        return len(set(padding)) > 1

    def _lenient(self, data: bytes | bytearray, pixels: Bytes) -> Bytes:
        try:
            return _turbo(data, pixels, strict=False)
        except (ValueError, KeyError):
            pass  # Pillow also reads the rare chroma layouts, and names the fault in a file that is beyond both.
        with raster.opened(bytes(data)) as image:
            image.draft(None, (image.width // self._shrink, image.height // self._shrink))
            pixels[...] = raster.to_rgb(image)
        return pixels


def _turbo(data: bytes | bytearray, pixels: Bytes, *, strict: bool) -> Bytes:
    """Decode into `pixels`, at the scale that gives its size."""
    simplejpeg.decode_jpeg(data, min_height=pixels.shape[0], min_width=pixels.shape[1], buffer=pixels, strict=strict)
    return pixels
