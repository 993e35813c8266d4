"""Large files that hold many samples each, read in parts."""

from collections.abc import Iterable

import numpy as np

from dataservice.sources.index import Index, IndexWriter
from dataservice.sources.listing import FileTable, Listing
from dataservice.sources.storage import Storage

COPIES = "copies"
"""The index's array of the contents of shards that cannot be read in parts, such as compressed ones."""

IN_PLACE = -1


class Shards:
    def __init__(self, storage: Storage, index: Index, inputs: Listing) -> None:
        self._index, self._files = index, FileTable(storage, index, inputs)

    @staticmethod
    def save(writer: IndexWriter, inputs: Listing, copies: list[int], ends: list[int]) -> None:
        """For each shard, `copies` has its start in `COPIES` or `IN_PLACE`, and `ends` the samples up to its last."""
        inputs.save(writer)
        writer.add("shards.copies", np.array(copies, np.int64))
        writer.add("shards.ends", np.array(ends, np.int64))

    def holding(self, sample: int) -> int:
        return int(self._index["shards.ends"].searchsorted(sample, "right"))

    def path(self, shard: int) -> str:
        return self._files[shard].path

    def read(self, shard: int, start: int, length: int) -> bytes:
        file, copy = self._files[shard], self._index["shards.copies"].item(shard)
        if copy == IN_PLACE:
            return self._files.storage.read(file, start, length)
        self._files.storage.unchanged(file)
        return self._index[COPIES][copy + start : copy + start + length].tobytes()

    def prefetch(self, parts: Iterable[tuple[int, int, int]]) -> None:
        """`parts` should be lazy: it is not consumed while reads are quick."""
        if self._files.is_slow:
            copies = self._index["shards.copies"]
            self._files.storage.prefetch(
                (self._files[shard], start, length) for shard, start, length in parts if copies[shard] == IN_PLACE
            )
