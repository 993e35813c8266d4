"""A table's columns in an index, where any row can be read without decoding its neighbours.

A column of numbers is one array. Any other column's values lie in the array `cells`, and it has their bounds.
"""

import marshal
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import xxhash

from dataservice.hashing import Indices
from dataservice.sources.index import Index, IndexWriter
from dataservice.sources.values import arrayed, as_labels
from dataservice_client.wire import Array

Kind = Literal["number", "text", "bytes", "array", "nested"]

_CELLS = "cells"


@dataclass
class _Pieces:
    kind: Kind
    dtype: str
    values: list[Array] = field(default_factory=list)
    nulls: list[Array] = field(default_factory=list)
    contents: Any = field(default_factory=xxhash.xxh3_64)


class ColumnWriter:
    """Takes a table some rows at a time. `nulls` is true for each row that has no value."""

    def __init__(self, writer: IndexWriter) -> None:
        self._writer = writer
        self._columns: dict[str, _Pieces] = {}
        self.size = 0
        writer.append(_CELLS, b"")

    def numbers(self, name: str, values: Array, nulls: Array) -> None:
        if name == "label" and values.dtype.kind in "iu":
            values = values.astype(np.int64)
        self._add(name, "number", values.dtype.str, values, nulls, values.tobytes())

    def cells(
        self, name: str, kind: Kind, data: bytes | memoryview, bounds: Array, nulls: Array, dtype: str = ""
    ) -> None:
        """Row i is `data[bounds[i]:bounds[i + 1]]`: UTF-8 text, bytes, an array of `dtype`, or a marshalled value."""
        bounds = bounds.astype(np.int64) + self._writer.append(_CELLS, data)
        self._add(name, kind, dtype, np.stack([bounds[:-1], bounds[1:]], 1), nulls, data)

    def records(self, name: str, kind: Kind, records: list[bytes]) -> None:
        bounds = np.cumsum([0, *map(len, records)])
        self.cells(name, kind, b"".join(records), bounds, np.zeros(len(records), bool))

    def finish(self) -> None:
        described = []
        for number, (name, column) in enumerate(self._columns.items()):
            values, nulls = np.concatenate(column.values), np.concatenate(column.nulls)
            self._writer.add(f"{number}.values", values)
            if nulls.any():
                self._writer.add(f"{number}.nulls", nulls)
            widths = np.diff(values) if column.kind == "array" else np.zeros(1, np.int64)
            width = int(widths.max()) if widths.min() == widths.max() else None
            described.append([name, column.kind, column.dtype, bool(nulls.any()), width, column.contents.hexdigest()])
        self._writer.meta["columns"] = described

    def _add(
        self, name: str, kind: Kind, dtype: str, values: Array, nulls: Array, contents: bytes | memoryview
    ) -> None:
        column = self._columns.setdefault(name, _Pieces(kind, dtype))
        column.values.append(values)
        column.nulls.append(nulls)
        column.contents.update(contents)
        self.size += len(contents) + values.nbytes


class Column:
    """One saved column. It pickles small."""

    def __init__(self, index: Index, number: int) -> None:
        self.name, self.kind, self._dtype, self._has_nulls, self._width, _ = index.meta["columns"][number]
        self._index, self._values, self._nulls = index, f"{number}.values", f"{number}.nulls"

    @property
    def stacks(self) -> bool:
        """Whether every row has a value of the same numeric shape, so that `take` works."""
        return not self._has_nulls and (self.kind == "number" or (self.kind == "array" and bool(self._width)))

    def value(self, row: int) -> Any:
        if self._has_nulls and self._index[self._nulls][row]:
            return None
        values = self._index[self._values]
        if self.kind == "number":
            return values.item(row) if self._dtype in ("<i8", "<f8", "|b1") else values[row]
        cell = self._index[_CELLS][values.item(row, 0) : values.item(row, 1)]
        if self.kind == "array":
            return cell.copy().view(self._dtype)
        data = cell.tobytes()
        return data if self.kind == "bytes" else data.decode() if self.kind == "text" else arrayed(marshal.loads(data))

    def take(self, rows: Indices) -> Array:
        values = self._index[self._values]
        if self.kind == "number":
            return values.take(rows)
        cells = self._index[_CELLS]
        windows: Array = np.ndarray((len(cells) - self._width + 1, self._width), np.uint8, cells, strides=(1, 1))
        taken: Array = np.ascontiguousarray(windows[values[rows, 0]]).view(self._dtype)
        return taken

    def labels(self) -> Array | None:
        values = self._index[self._values]
        if self._has_nulls or self.kind not in ("number", "text"):
            return None
        return values if self.kind == "number" else as_labels([self.value(row) for row in range(len(values))])

    def lengths(self) -> Array | None:
        if self.kind != "array":
            return None
        lengths: Array = np.diff(self._index[self._values])[:, 0] // np.dtype(self._dtype).itemsize
        return lengths
