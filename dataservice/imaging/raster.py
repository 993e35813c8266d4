"""The formats that Pillow decodes for us."""

import io
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError

from dataservice import limits
from dataservice.imaging import orientation
from dataservice_client.errors import DataServiceError, DecodeError, LimitExceeded
from dataservice_client.wire import Bytes

# Pillow knows many more, and runs Ghostscript for one of them.
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "WEBP", "TIFF", "AVIF", "JPEG2000")

if Image.MAX_IMAGE_PIXELS is not None:
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, limits.IMAGE_PIXELS)


def check_size(height: int, width: int) -> None:
    if height * width > limits.IMAGE_PIXELS:
        raise LimitExceeded(f"the image is {width}×{height}; the limit is {limits.IMAGE_PIXELS} pixels")
    if not height or not width:
        raise DecodeError(f"the image is {width}×{height}: it has no pixels")


@contextmanager
def opened(data: bytes) -> Iterator[Image.Image]:
    """Open a file, and turn whatever goes wrong while it is open into our own errors."""
    # Users' datasets often turn this on for the whole process, and Pillow then fills in what a file lacks.
    lenient, ImageFile.LOAD_TRUNCATED_IMAGES = ImageFile.LOAD_TRUNCATED_IMAGES, False
    try:
        with Image.open(io.BytesIO(data), formats=FORMATS) as image:
            check_size(image.height, image.width)
            yield image
    except (DataServiceError, MemoryError):
        raise
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise LimitExceeded(f"the image has more than the limit of {limits.IMAGE_PIXELS} pixels") from error
    except UnidentifiedImageError:
        if not data:
            raise DecodeError("the image file is empty") from None
        raise DecodeError(
            f"the file is not an image, or its header is damaged: it has {len(data)} bytes and begins {data[:16]!r}; "
            f"the formats are {', '.join(FORMATS)}"
        ) from None
    except Exception as error:  # Pillow's parsers raise many types.
        raise DecodeError(f"the image is truncated or damaged: {error}") from error
    finally:
        ImageFile.LOAD_TRUNCATED_IMAGES = lenient


def to_rgb(image: Image.Image) -> Bytes:
    """Return the first frame. Alpha is dropped, as in torchvision's loader, and deep samples keep their top 8 bits."""
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format == "PPM"):
        (bits, *_) = getattr(image, "tag_v2", {}).get(ExifTags.Base.BitsPerSample, (16,))
        image = Image.fromarray((np.asarray(image) >> (bits - 8)).astype(np.uint8))
    elif image.mode in ("I", "F"):
        raise DecodeError(
            "the image has signed, 32-bit or float samples, which fix no white; save it with 8 or 16 bits"
        )
    image.load()
    image.info.pop("transparency", None)
    return np.array(image if image.mode == "RGB" else image.convert("RGB"))


class Raster:
    """A file in any format but JPEG."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        self.to_upright = self.to_stored = orientation.AS_IS
        with opened(data) as image:
            self.size = image.height, image.width
            self._has_checksums = image.format == "PNG"
            if image.format == "TIFF":  # Pillow turns these by itself.
                self.to_stored = orientation.inverse(orientation.valid(image.getexif().get(orientation.TAG)))
            elif isinstance(exif := image.info.get("exif"), bytes):
                self.to_upright = orientation.from_exif(exif)

    def decode(self) -> Bytes:
        if self._has_checksums:
            with opened(self._data) as image:
                image.verify()
        return self.decode_window((0, 0, *self.size))

    def decode_window(self, window: orientation.Window) -> Bytes:
        """Return every pixel: these formats cannot stop early."""
        with opened(self._data) as image:
            pixels = to_rgb(image)
        if pixels.shape[:2] != self.size:
            raise DecodeError(f"the image is damaged: its header says {self.size}, but it holds {pixels.shape[:2]}")
        return pixels
