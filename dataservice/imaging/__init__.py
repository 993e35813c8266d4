"""Decodes image files as they really come."""

import numpy as np

from dataservice.imaging import jpeg, orientation, raster
from dataservice.imaging.orientation import Window
from dataservice_client.wire import Bytes

__all__ = ["Encoded", "Window"]


class Encoded:
    """An image file's bytes, decoded only when and as far as the engine needs them.

    The content decides the format, never the name. `orient` applies the EXIF orientation. `min_side` lets a JPEG
    decode at 1/2, 1/4 or 1/8 of its size, as far as leaves the short side that long; other formats ignore it.
    Both methods raise `DecodeError` for a damaged file, and `LimitExceeded` for one with too many pixels.
    """

    __slots__ = ("_parsed", "data", "min_side", "orient")

    def __init__(self, data: bytes, *, orient: bool = True, min_side: int | None = None) -> None:
        self.data = data
        self.orient = orient
        self.min_side = min_side
        self._parsed: tuple[jpeg.Jpeg | raster.Raster, int] | None = None

    def _parse(self) -> tuple[jpeg.Jpeg | raster.Raster, int]:
        """Return the file's decoder, and the orientation to apply to what that gives."""
        if self._parsed is None:
            data = bytes(self.data)
            file = jpeg.Jpeg(data, self.min_side) if data.startswith(jpeg.MAGIC) else raster.Raster(data)
            self._parsed = file, file.to_upright if self.orient else file.to_stored
        return self._parsed

    def size(self) -> tuple[int, int]:
        """Return the height and width that `decode` gives, from the header alone."""
        file, turn = self._parse()
        return orientation.size(file.size, turn)

    def decode(self, window: Window | None = None) -> Bytes:
        """Return C-contiguous uint8 H×W×3 RGB.

        With a window (top, left, bottom, right), the pixels inside it equal those of a whole decode. Those outside
        may be anything, and damage may go unnoticed, so it is for files that have decoded whole before.
        """
        file, turn = self._parse()
        if window is None:
            return orientation.apply(file.decode(), turn)
        height, width = self.size()
        top, left, bottom, right = map(int, window)
        top, left, bottom, right = max(top, 0), max(left, 0), min(bottom, height), min(right, width)
        if top >= bottom or left >= right:
            return np.empty((height, width, 3), np.uint8)
        rows, columns = orientation.origin((top, left, bottom, right), file.size, turn)
        stored = file.decode_window((rows.start, columns.start, rows.stop, columns.stop))
        if turn == orientation.AS_IS:
            return stored
        pixels = np.empty((height, width, 3), np.uint8)
        pixels[top:bottom, left:right] = orientation.apply(stored[rows, columns], turn)
        return pixels
