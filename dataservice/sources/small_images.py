"""What CIFAR and MNIST share: pictures of one size, few enough for the index to hold them all."""

from collections.abc import Callable
from typing import Any

import numpy as np

from dataservice import hashing, limits
from dataservice.hashing import Indices
from dataservice.sources.base import Source
from dataservice.sources.compression import open_unpacked
from dataservice.sources.file import MISSING, File, join
from dataservice.sources.index import Index, IndexWriter, checksum
from dataservice.sources.storage import Storage
from dataservice_client.wire import Array


class SmallImages(Source):
    def _save(self, storage: Storage, files: list[File], option: Any, parse: Callable[[], tuple[Array, Array]]) -> None:
        """`parse` returns the images, as N×H×W×3 or grey N×H×W, and their labels."""

        def build(writer: IndexWriter) -> None:
            images, labels = parse()
            writer.add("images", images)
            writer.add("labels", labels.astype(np.int64))
            writer.meta["contents"] = [images.shape, checksum(images, labels)]

        name = type(self).__name__
        self._storage, self._files = storage, files
        self._index = Index.ensure(storage.context, [name, files[0].path, option], hashing.digest(files), build)
        self._length = len(self._index["labels"])
        self.fingerprint = hashing.digest(name, self._index.meta)
        self.version = hashing.digest(self.fingerprint, files, self.classes)

    def __len__(self) -> int:
        return self._length

    def read(self, index: int) -> dict[str, Any]:
        columns = self.read_columns(np.array([index]))
        return {"image": columns["image"][0], "label": columns["label"].item()}

    def read_columns(self, indices: Indices) -> dict[str, Array]:
        for file in self._files:
            self._storage.unchanged(file)
        _, height, width, *_ = self._index["images"].shape
        limits.check("the size of the batch in bytes", len(indices) * height * width * 3, limits.BATCH_BYTES)
        images = self._index["images"].take(indices, 0)
        if images.ndim == 3:
            images = _as_rgb(images)
        return {"image": images, "label": self._index["labels"][indices]}

    def locate(self, index: int) -> str:
        return f"{self._files[0].path}{' and those after it' * (len(self._files) > 2)}, record {index}"

    def labels(self, column: str = "label") -> Array | None:
        return self._index["labels"] if column == "label" else None


def first_present(storage: Storage, root: str, names: list[str]) -> File | None:
    files = (storage.stat(join(root, name)) for name in names)
    return next((file for file in files if file.size != MISSING), None)


def unpacked(storage: Storage, file: File) -> bytes:
    with open_unpacked(storage, file) as stream:
        data = stream.read(limits.ARRAY_BYTES + 1)
    limits.check(f"the size of {file.path} in bytes", max(len(data), file.size), limits.ARRAY_BYTES)
    return data


def _as_rgb(grey: Array) -> Array:
    import cv2  # Ten times as fast as NumPy's repeat.

    if not grey.size:
        return np.empty((*grey.shape, 3), np.uint8)
    return cv2.cvtColor(grey.reshape(1, -1), cv2.COLOR_GRAY2RGB).reshape(*grey.shape, 3)
