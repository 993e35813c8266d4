"""A file or object, as it was when a dataset was indexed."""

from typing import NamedTuple

import xxhash

from dataservice.config.context import is_url
from dataservice_client.errors import DatasetChanged

MISSING = -1


class File(NamedTuple):
    path: str
    size: int
    """`MISSING` if there was no regular file at the path."""
    stamp: int
    """The modification time in nanoseconds, or a hash of the ETag. Reads compare it."""
    touched: int = 0
    """The ctime, which also shows an overwrite that kept the modification time. Only versions use it."""

    def changed(self) -> DatasetChanged:
        return DatasetChanged(f"{self.path} has changed since it was indexed; refresh the dataset", file=self.path)


Span = tuple[File, int, int]
"""A file, an offset and a length."""


def stamp_of(tag: str) -> int:
    """Hash an ETag, which some stores quote in a reply and not in a listing."""
    return xxhash.xxh3_64_intdigest(tag.removeprefix("W/").strip('"').encode()) >> 1


def join(root: str, name: str) -> str:
    """Return where `name` lies: under `root`, unless it is absolute or a URL."""
    return name if name.startswith("/") or is_url(name) else f"{root.rstrip('/')}/{name}"


def is_hidden(name: str) -> bool:
    """Whether a file or folder is the litter of an operating system or a tool."""
    return name.startswith(".") or name in ("__MACOSX", "@eaDir", "$RECYCLE.BIN")
