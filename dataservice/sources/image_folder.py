"""Images in one folder a class."""

import os
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from dataservice import hashing
from dataservice.config.context import Context, is_url
from dataservice.hashing import Indices
from dataservice.imaging import Encoded
from dataservice.sources.base import Source
from dataservice.sources.file import is_hidden, join
from dataservice.sources.index import Index, IndexWriter, checksum
from dataservice.sources.listed_images import IMAGE_SUFFIXES, MinSide
from dataservice.sources.listing import FileTable, Listing
from dataservice.sources.storage import Storage
from dataservice_client.errors import ConfigError
from dataservice_client.wire import Array


class ImageFolder(Source):
    """Images under `root/<class>/`, at any depth, numbered and ordered as torchvision does. Gives `image` and `label`.

    `root` is a folder or an object-store URL. Hidden files and folders are left out. A folder that holds its images
    directly is one class; `flat: true` says so even if it has sub-folders, and `flat: false` leaves out whatever lies
    directly in `root`. `classes` fixes the labels, so that a missing class shifts none: a list of folder names, or the
    path of the training folder. `extensions` replaces the usual image suffixes. `decode_min_side` lets a large JPEG
    decode at a reduced size whose shorter side is at least that: faster, with slightly different pixels.
    """

    decodes = True

    def __init__(
        self,
        root: str,
        classes: list[str] | str | None = None,
        flat: bool | None = None,
        extensions: Annotated[list[str], Field(min_length=1, max_length=64)] | None = None,
        decode_min_side: MinSide = None,
        *,
        context: Context,
    ) -> None:
        storage, root = Storage(context), context.resolve(root)
        suffixes = tuple(f".{name.lower().lstrip('.')}" for name in extensions) if extensions else IMAGE_SUFFIXES
        listing, folders = Listing.walk(storage, root, suffixes)
        loose = dict(folders).get("", 0)
        if flat is None:
            flat = loose == len(listing)
            if not flat and loose > len(listing) - loose:
                raise ConfigError(
                    f"{root} holds {loose} images directly and {len(listing) - loose} in sub-folders; "
                    "set flat: true to read all as one class, or flat: false to read only the class folders"
                )
        if flat:
            groups = [(root.rstrip("/").rpartition("/")[2], len(listing))]
        else:
            listing = listing.without_first(loose)
            groups = [(folder.partition("/")[0], count) for folder, count in folders if folder]
        if not len(listing):
            raise ConfigError(f"{root} holds no file that ends in {', '.join(suffixes)}")

        if isinstance(classes, str):
            classes = _class_folders(storage, context.resolve(classes))
        self.classes = sorted({name for name, _ in groups}) if classes is None else classes
        labels = _labels(root, groups, self.classes)
        # A flat folder's one class is named after wherever the folder happens to lie.
        self.fingerprint = hashing.digest("ImageFolder", listing.fingerprint, checksum(labels))
        self.version = hashing.digest(self.fingerprint, listing.version, self.classes, decode_min_side)

        def build(writer: IndexWriter) -> None:
            listing.save(writer)
            writer.add("labels", labels)

        family = ["ImageFolder", root, classes, flat, suffixes, decode_min_side]
        self._index = Index.ensure(context, family, self.version, build)
        self._files = FileTable(storage, self._index, listing)
        self._min_side = decode_min_side

    def __len__(self) -> int:
        return len(self._files)

    def read(self, index: int) -> dict[str, Any]:
        image = Encoded(self._files.read(index), min_side=self._min_side)
        return {"image": image, "label": self._index["labels"].item(index)}

    def index_columns(self, indices: Indices) -> dict[str, Array]:
        return {"label": self._index["labels"][indices]}

    def prefetch(self, indices: Indices) -> None:
        self._files.prefetch(indices)

    def locate(self, index: int) -> str:
        return self._files[index].path

    def labels(self, column: str = "label") -> Array | None:
        return self._index["labels"] if column == "label" else None


def _class_folders(storage: Storage, root: str) -> list[str]:
    if is_url(root):
        names = storage.remote.folders(root)
    elif os.path.isdir(root):
        names = [name for name in os.listdir(root) if os.path.isdir(join(root, name))]
    else:
        raise ConfigError(f"classes must be a list of names or a folder, and {root} is not a folder")
    return sorted(name for name in names if not is_hidden(name))


def _labels(root: str, groups: list[tuple[str, int]], classes: list[str]) -> Array:
    numbers = {name: number for number, name in enumerate(classes)}
    if len(numbers) < len(classes):
        twice = next(name for number, name in enumerate(classes) if numbers[name] != number)
        raise ConfigError(f"classes names {twice!r} twice")
    for name, count in groups:
        if count and name not in numbers:
            raise ConfigError(
                f"{root} holds images of the class {name!r}, which is not in classes; add it or move them"
            )
    return np.repeat(np.array([numbers.get(name, 0) for name, _ in groups], np.int64), [count for _, count in groups])
