"""JSON Lines: one object a line."""

import codecs
from array import array
from collections.abc import Iterator
from typing import Any, BinaryIO, Literal

import numpy as np
import pydantic_core
import xxhash

from dataservice import hashing
from dataservice.config.context import Context, is_url, progress
from dataservice.hashing import Indices
from dataservice.sources.base import Source
from dataservice.sources.compression import open_unpacked, with_compressed
from dataservice.sources.file import File
from dataservice.sources.index import Index, IndexWriter
from dataservice.sources.lines import LINE_BYTES, line_error, listed_path, not_utf8, under
from dataservice.sources.listed_images import ListedImages, MinSide, folders_of, path_column
from dataservice.sources.listing import Listing, pack
from dataservice.sources.patterns import Paths, find
from dataservice.sources.shards import COPIES, IN_PLACE, Shards
from dataservice.sources.storage import Storage
from dataservice.sources.values import ColumnNames, arrayed, as_labels, check_columns
from dataservice_client.errors import ConfigError, DecodeError
from dataservice_client.wire import Array

_COPIED_REMOTE_BYTES = 1 << 30  # Indexing downloads it all anyway, and a request for each line would be slow.


class Jsonl(Source):
    """Files of one JSON object a line, compressed or not. Gives the object's fields; a list of numbers is an array.

    `columns` keeps only those fields. `image_column` names a field of image paths, which start at `root` or else at
    the file's folder, and gives `image`; one called `image`, `file_name` or the like is found by itself, unless this
    is `false`. A line that is not a JSON object is an error at once, or with `check: false` a bad sample.
    `decode_min_side` is as in ImageFolder.
    """

    def __init__(
        self,
        path: Paths,
        columns: ColumnNames = None,
        image_column: str | Literal[False] | None = None,
        root: str | None = None,
        check: bool = True,
        decode_min_side: MinSide = None,
        *,
        context: Context,
    ) -> None:
        storage = Storage(context)
        inputs = find(storage, path, with_compressed(".jsonl", ".ndjson", ".json"))
        family = ["Jsonl", inputs.root, path, columns, image_column, bool(root), check]
        scan = _Scan(storage, inputs, columns, image_column, folders_of(inputs, root), check)
        self._index = Index.ensure(context, family, inputs.version, scan.build)
        self._shards = Shards(storage, self._index, inputs)
        self._length, self._columns = len(self._index["rows"]), columns
        self._image_column: str | None = self._index.meta["image_column"]
        self._images = None
        if self._image_column:
            base = context.resolve(root) if root else inputs.root
            self._images = ListedImages(storage, family, base, self._index["names"].tobytes(), min_side=decode_min_side)
            self.decodes = True
        self.fingerprint = hashing.digest("Jsonl", self._index.meta, columns, self._images and self._images.fingerprint)
        self.version = hashing.digest(self.fingerprint, inputs.version, self._images and self._images.version)

    def __len__(self) -> int:
        return self._length

    def read(self, index: int) -> dict[str, Any]:
        record = self._record(index)
        sample = {name: arrayed(record[name]) for name in self._columns or record}
        if self._images:
            sample.pop("image", None)
            return {"image": self._images.read(index), **sample}
        return sample

    def prefetch(self, indices: Indices) -> None:
        self._shards.prefetch(map(self._part, indices.tolist()))
        if self._images:
            self._images.prefetch(indices)

    def locate(self, index: int) -> str:
        line = f"{self._shards.path(self._shards.holding(index))}, line {self._index['rows'][index, 2]}"
        return f"{self._images.path(index)} ({line})" if self._images else line

    def labels(self, column: str = "label") -> Array | None:
        if column == "label" and "labels" in self._index:
            return self._index["labels"]
        if column not in self._index.meta["scalars"]:
            return None
        return as_labels([self._record(index).get(column) for index in range(self._length)])

    def _part(self, index: int) -> tuple[int, int, int]:
        rows = self._index["rows"]
        return self._shards.holding(index), rows.item(index, 0), rows.item(index, 1)

    def _record(self, index: int) -> dict[str, Any]:
        line = self._shards.read(*self._part(index))
        try:
            return _parse(line, self._columns)
        except ValueError as error:
            raise DecodeError(f"{self.locate(index)}: {error}") from error


def _parse(line: bytes, columns: list[str] | None) -> dict[str, Any]:
    try:
        record = pydantic_core.from_json(line)
    except ValueError as error:
        cause = "a JSON array begins here" if line == b"[" else str(error).replace("line 1 column", "column")
        raise ValueError(f"this is not JSON ({cause}); each line must hold one whole object") from None
    if type(record) is not dict:
        raise ValueError(f"it holds a JSON {type(record).__name__}; each line must hold one object")
    for name in columns or ():
        if name not in record:
            raise ValueError(f"it has no field {name!r}, only {list(record)[:20]}")
    return record


class _Scan:
    def __init__(
        self,
        storage: Storage,
        inputs: Listing,
        columns: list[str] | None,
        image_column: str | Literal[False] | None,
        folders: list[str],
        check: bool,
    ) -> None:
        self._storage, self._inputs, self._columns, self._folders = storage, inputs, columns, folders
        self._image_column, self._check = image_column, check
        self._scalars: list[str] | None = None
        self._labels: array[int] | None = array("q")
        self._names: list[str] = []

    def build(self, writer: IndexWriter) -> None:
        rows, copies, ends, contents = array("q"), [], [], xxhash.xxh3_128()
        small = self._inputs.stats[:, 0].sum() <= _COPIED_REMOTE_BYTES
        for file, folder in zip(self._inputs.files(), self._folders, strict=True):
            with open_unpacked(self._storage, file) as stream:
                copied = not stream.seekable() or not self._storage.has_ranges(file) or (small and is_url(file.path))
                copies.append(writer.append(COPIES, b"") if copied else IN_PLACE)
                for number, start, line in _lines(file, stream):
                    self._note(file, folder, number, line)
                    contents.update(line)
                    rows.extend((writer.append(COPIES, line) - copies[-1] if copied else start, len(line), number))
            ends.append(len(rows) // 3)
        if not rows:
            raise ConfigError(f"{self._inputs.files()[0].path} holds no line")
        Shards.save(writer, self._inputs, copies, ends)
        writer.add("rows", np.frombuffer(rows, np.int64).reshape(-1, 3))  # Start, length, line number.
        writer.add("names", pack(self._names))
        if self._labels:
            writer.add("labels", np.frombuffer(self._labels, np.int64))
        image_column = self._image_column or None
        writer.meta.update(contents=contents.hexdigest(), image_column=image_column, scalars=self._scalars or [])

    def _note(self, file: File, folder: str, number: int, line: bytes) -> None:
        try:
            record = _parse(line, self._columns)
        except ValueError as error:
            if self._check:
                is_text = b"\0" not in line and line.decode(errors="ignore").encode() == line
                raise (line_error(file.path, number, str(error)) if is_text else not_utf8(file.path, number)) from None
            record = {}
        if self._scalars is None and record:
            self._scalars = [name for name, value in record.items() if type(value) in (int, float, str, bool)]
            if self._image_column is None:
                self._image_column = path_column({name: record[name] for name in self._columns or record}) or False
            elif self._image_column:
                check_columns([self._image_column], list(record), file.path)
        if self._image_column is not False:
            name = record.get(self._image_column or "")
            self._names.append(under(folder, listed_path(name)) if type(name) is str and "\0" not in name else "")
        if self._labels is not None:
            if type(label := record.get("label")) is int and abs(label) < 1 << 63:
                self._labels.append(label)
            else:
                self._labels = None


def _lines(file: File, stream: BinaryIO) -> Iterator[tuple[int, int, bytes]]:
    """Yield the number, offset and bytes of each line that is not blank, without the space around it."""
    end = 0
    for number, raw in enumerate(iter(lambda: stream.readline(LINE_BYTES), b""), start=1):
        if len(raw) == LINE_BYTES:
            raise line_error(file.path, number, f"it is longer than the limit of {LINE_BYTES} bytes")
        end += len(raw)
        if line := raw.removeprefix(codecs.BOM_UTF8).lstrip():
            yield number, end - len(line), line.rstrip()
        if number % 65_536 == 0 and stream.seekable():
            progress(f"reading {file.path}", end, file.size)
