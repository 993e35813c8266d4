"""The image files that a list, a table or an annotation file names."""

import os
from typing import Annotated, Any

from pydantic import Field

from dataservice import limits
from dataservice.hashing import Indices
from dataservice.imaging import Encoded
from dataservice.sources.file import join
from dataservice.sources.index import Index
from dataservice.sources.listing import FileTable, Listing
from dataservice.sources.storage import Storage
from dataservice_client.errors import ConfigError, DecodeError

IMAGE_SUFFIXES = tuple(
    f".{name}"
    for name in ["jpg", "jpeg", "png", "webp", "bmp", "tif", "tiff", "gif", "ppm", "pgm", "jfif", "mpo", "avif"]
)

MinSide = Annotated[int, Field(ge=1, le=limits.OUTPUT_SIDE)] | None

_PATH_COLUMNS = ("image", "img", "image_path", "file_name", "filename", "file_path", "filepath", "path", "file")


class ListedImages:
    """Has an index of its own, so that a changed image does not make the list be parsed again."""

    def __init__(
        self,
        storage: Storage,
        family: Any,
        root: str,
        names: bytes,
        *,
        min_side: int | None,
        orient: bool = True,
        optional: bool = False,
    ) -> None:
        listing = Listing.of(storage, root, names)
        if len(listing) == len(listing.missing) and not optional:
            raise ConfigError(
                f"none of the {len(listing)} listed images exists; the first would be {join(root, listing.name(0))}. "
                "Set root to the folder that their paths start from"
            )
        self.fingerprint, self.version = listing.fingerprint, f"{listing.version}/{min_side}"
        index = Index.ensure(storage.context, ["images", family, root], listing.version, listing.save)
        self._files = FileTable(storage, index, listing)
        self._min_side, self._orient = min_side, orient

    def read(self, row: int) -> Encoded:
        file = self._files[row]
        if file.path.endswith("/"):
            raise DecodeError("the sample has no image")
        return Encoded(self._files.storage.read(file), orient=self._orient, min_side=self._min_side)

    def prefetch(self, rows: Indices) -> None:
        self._files.prefetch(rows)

    def path(self, row: int) -> str:
        return self._files[row].path


def path_column(first_row: dict[str, Any]) -> str | None:
    """Return the column that holds image paths, going by its name and its first value."""
    for name in _PATH_COLUMNS:
        if isinstance(value := first_row.get(name), str) and value.lower().endswith(IMAGE_SUFFIXES):
            return name
    return None


def folders_of(inputs: Listing, root: str | None) -> list[str]:
    """Return what to put before the paths in each input: its own folder, unless there is a `root`."""
    return ["" if root else os.path.dirname(inputs.name(row).partition("?")[0]) for row in range(len(inputs))]
