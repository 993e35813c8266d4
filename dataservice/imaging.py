"""Decodes image files as they really come."""

import simplejpeg

from dataservice_client.wire import Bytes


class Encoded:
    """An image file's bytes, decoded only when and as far as the engine needs them."""

    def __init__(self, data: bytes, *, orient: bool = True, min_side: int | None = None) -> None:
        self.data = data

    def size(self) -> tuple[int, int]:
        """Return the height and width that `decode` gives, from the header alone."""
        height, width, *_ = simplejpeg.decode_jpeg_header(self.data)
        return height, width

    def decode(self, window: tuple[int, int, int, int] | None = None) -> Bytes:
        """Return C-contiguous uint8 H×W×3 RGB.

        With a window (top, left, bottom, right), only the pixels inside it need be right, and damage outside it may
        go unnoticed.
        """
        pixels: Bytes = simplejpeg.decode_jpeg(self.data)
        return pixels
