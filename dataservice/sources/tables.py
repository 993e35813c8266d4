"""Parquet and CSV. Neither can be read a row at a time, so the index holds their columns unpacked."""

from collections.abc import Callable
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from dataservice import hashing
from dataservice.config.context import Context
from dataservice.hashing import Indices
from dataservice.imaging import Encoded
from dataservice.sources.base import Source
from dataservice.sources.cell_types import CellType
from dataservice.sources.columns import Column, ColumnWriter
from dataservice.sources.compression import with_compressed
from dataservice.sources.csv_rows import CsvFile
from dataservice.sources.csv_scan import CsvScan
from dataservice.sources.index import Index, IndexWriter
from dataservice.sources.lines import listed_path, under
from dataservice.sources.listed_images import ListedImages, MinSide, folders_of
from dataservice.sources.listing import FileTable, Listing, pack
from dataservice.sources.parquet_scan import ParquetScan
from dataservice.sources.patterns import Paths, find
from dataservice.sources.storage import Storage
from dataservice.sources.values import ColumnNames
from dataservice_client.errors import ConfigError, DecodeError
from dataservice_client.wire import Array


class Table(Source):
    _place = "row"

    def _save(
        self,
        storage: Storage,
        inputs: Listing,
        options: list[Any],
        scan: Callable[[], ParquetScan | CsvScan],
        columns: list[str] | None,
        root: str | None,
        min_side: int | None,
    ) -> None:
        family = [type(self).__name__, inputs.root, options, columns, bool(root)]
        index = Index.ensure(
            storage.context, family, inputs.version, lambda writer: _build(writer, inputs, scan(), root)
        )
        self._index, self._files = index, FileTable(storage, index, inputs)
        self._length, self._min_side = len(index["places"]), min_side
        saved = {column.name: column for column in (Column(index, at) for at in range(len(index.meta["columns"])))}
        image, self._other_images = index.meta["image"], index.meta["other_images"]
        self._embedded = saved.pop(image) if image and saved[image].kind == "bytes" else None
        self._listed = None
        if "names" in index:
            base = storage.context.resolve(root) if root else inputs.root
            names, optional = index["names"].tobytes(), self._embedded is not None
            self._listed = ListedImages(storage, family, base, names, min_side=min_side, optional=optional)
        if image and image != "image" and "image" in saved:
            raise ConfigError(f"the column 'image' would hide the pictures of {image!r}; leave it out with columns")
        if image == "image" or (columns and image not in columns):
            saved.pop(image, None)
        self._columns = saved
        self._stacks = all(column.stacks for column in saved.values())
        self.decodes, self.classes = bool(image), index.meta["classes"]
        self.fingerprint = hashing.digest(family[0], index.meta, list(saved), self._listed and self._listed.fingerprint)
        self.version = hashing.digest(self.fingerprint, inputs.version, self._listed and self._listed.version, min_side)

    def __len__(self) -> int:
        return self._length

    def read(self, index: int) -> dict[str, Any]:
        self._files.storage.unchanged(self._files[self._file_of(index)])
        sample: dict[str, Any] = {}
        if self._embedded and (data := self._embedded.value(index)) is not None:
            sample["image"] = Encoded(data, min_side=self._min_side)
        elif self._listed:
            sample["image"] = self._listed.read(index)
        elif self.decodes:
            raise DecodeError("the sample has no image")
        for name, column in self._columns.items():
            sample[name] = column.value(index)
        for name in self._other_images:
            sample[name] = None if sample[name] is None else Encoded(sample[name]).decode()
        return sample

    def read_columns(self, indices: Indices) -> dict[str, Array] | None:
        if self.decodes or not self._stacks:
            return None
        for file in np.unique(self._index["ends"].searchsorted(indices, "right")).tolist():
            self._files.storage.unchanged(self._files[file])
        return {name: column.take(indices) for name, column in self._columns.items()}

    def index_columns(self, indices: Indices) -> dict[str, Array] | None:
        if (
            not self.decodes
            or not self._stacks
            or not self._columns.keys().isdisjoint(("boxes", "mask", "masks", "polygons"))
        ):
            return None
        return {name: column.take(indices) for name, column in self._columns.items()}

    def prefetch(self, indices: Indices) -> None:
        if self._listed:
            self._listed.prefetch(indices)

    def locate(self, index: int) -> str:
        place = f"{self._files[self._file_of(index)].path}, {self._place} {self._index['places'][index]}"
        return f"{self._listed.path(index)} ({place})" if self._listed and not self._embedded else place

    def labels(self, column: str = "label") -> Array | None:
        return self._columns[column].labels() if column in self._columns else None

    def lengths(self, field: str | None = None) -> Array | None:
        """Return the length of every row's list in a column: by default `input_ids` or `tokens`."""
        column = self._columns.get(field) if field else self._columns.get("input_ids") or self._columns.get("tokens")
        return column.lengths() if column else None

    def _file_of(self, index: int) -> int:
        return int(self._index["ends"].searchsorted(index, "right"))


class Parquet(Table):
    """Parquet files, a row a sample. Needs the extra `tables`, and room in the state directory for their columns.

    `columns` keeps only those. A list of numbers is an array, a date is text, and a null is None (NaN among floats).
    `image_column` names the column that gives `image`: a Hugging Face image, bytes, or paths that start at `root` or
    else at the file's folder. Such a column is found by itself, unless this is `false`. `decode_min_side` is as in
    ImageFolder.
    """

    def __init__(
        self,
        path: Paths,
        columns: ColumnNames = None,
        image_column: str | Literal[False] | None = None,
        root: str | None = None,
        decode_min_side: MinSide = None,
        *,
        context: Context,
    ) -> None:
        storage = Storage(context)
        inputs = find(storage, path, (".parquet", ".pq"))

        def scan() -> ParquetScan:
            return ParquetScan(storage, inputs.files(), columns, image_column)

        self._save(storage, inputs, [path, image_column], scan, columns, root, decode_min_side)


class Csv(Table):
    """CSV or TSV files in UTF-8, compressed or not, a row a sample.

    A column is int, float or bool if all its cells are, and otherwise text, so `007` stays text; `types` sets that
    for named columns. `delimiter`, title lines and the `decimal` mark are worked out; `skip_lines` passes over a fixed
    number of lines. `names` names the columns of a file that has no header, and `header` says outright whether it has
    one. `columns`, `image_column`, `root` and `decode_min_side` are as in Parquet.
    """

    _place = "line"

    def __init__(
        self,
        path: Paths,
        columns: ColumnNames = None,
        image_column: str | Literal[False] | None = None,
        root: str | None = None,
        types: dict[str, CellType] | None = None,
        delimiter: Annotated[str, Field(pattern='^[^"\r\n\\x00]$')] | None = None,
        decimal: Literal[".", ","] | None = None,
        header: bool | None = None,
        names: ColumnNames = None,
        skip_lines: Annotated[int, Field(ge=0, le=1 << 48)] = 0,
        decode_min_side: MinSide = None,
        *,
        context: Context,
    ) -> None:
        storage = Storage(context)
        inputs = find(storage, path, with_compressed(".csv", ".tsv"))

        def scan() -> CsvScan:
            files = [CsvFile(storage, file, delimiter, names, header, skip_lines) for file in inputs.files()]
            return CsvScan(files, columns, image_column, types or {}, decimal)

        options = [path, image_column, types, delimiter, decimal, header, names, skip_lines]
        self._save(storage, inputs, options, scan, columns, root, decode_min_side)


def _build(writer: IndexWriter, inputs: Listing, scan: ParquetScan | CsvScan, root: str | None) -> None:
    table, folders = ColumnWriter(writer), folders_of(inputs, root)
    counts, places, names, listed = np.zeros(len(inputs), np.int64), [], [], False
    for file, rows, paths in scan.run(table):
        counts[file] += len(rows)
        places.append(rows)
        listed = listed or paths is not None
        if paths and any("\0" in path for path in paths):
            raise ConfigError(f"{inputs.files()[file].path}: an image path holds a NUL character")
        names.append(pack([under(folders[file], listed_path(path)) for path in paths]) if paths else bytes(len(rows)))
    if not places:
        raise ConfigError(f"{inputs.files()[0].path} holds no row")
    table.finish()
    inputs.save(writer)
    writer.add("ends", counts.cumsum())
    writer.add("places", np.concatenate(places))
    if listed:
        writer.add("names", b"".join(names))
    writer.meta.update(image=scan.image, other_images=scan.other_images, classes=scan.classes)
