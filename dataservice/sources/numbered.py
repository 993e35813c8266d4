"""Rows that hold only their number, for looking at an order without any data."""

import numpy as np

from dataservice.hashing import digest
from dataservice.sources.base import Source
from dataservice_client.wire import Array


class Numbered(Source):
    def __init__(self, length: int, labels: list[int] | None = None) -> None:
        self._labels = None if labels is None else np.array(labels, np.int64)
        self._length = length if labels is None else len(labels)
        self.fingerprint = self.version = digest("numbered", self._length, self._labels)

    def __len__(self) -> int:
        return self._length

    def read(self, index: int) -> int:
        return index

    def labels(self, column: str = "label") -> Array | None:
        return self._labels
