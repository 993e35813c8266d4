"""Unpacks Parquet files into columns. Only the process that builds the index loads pyarrow."""

import contextlib
import json
import marshal
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np

from dataservice.config.context import progress
from dataservice.sources.columns import ColumnWriter
from dataservice.sources.compression import check_expansion
from dataservice.sources.extras import require
from dataservice.sources.file import File
from dataservice.sources.listed_images import path_column
from dataservice.sources.storage import Storage
from dataservice.sources.values import check_columns
from dataservice_client.errors import ConfigError, DataServiceError
from dataservice_client.wire import Array

_BATCH_BYTES = 16 << 20
_BATCH_ROWS = 16_384


class ParquetScan:
    def __init__(
        self, storage: Storage, files: list[File], columns: list[str] | None, image_column: str | bool | None
    ) -> None:
        self._arrow = require("pyarrow", "tables", "Parquet")
        self._parquet = require("pyarrow.parquet", "tables", "Parquet")
        self._storage, self._files, self._wanted, self._image_column = storage, files, columns, image_column
        self.image: str | None = None
        self.other_images: list[str] = []
        self.classes: list[str] | None = None
        self._schema: Any = None

    def run(self, table: ColumnWriter) -> Iterator[tuple[int, Array, list[str] | None]]:
        """Write some rows, then yield the number of their file, their rows in it, and their image paths if any."""
        self._plan()
        for number, file in enumerate(self._files):
            done, before = 0, table.size
            with self._open(file) as parquet, ThreadPoolExecutor(1) as decoder:
                meta = parquet.metadata
                size = sum(meta.row_group(group).total_byte_size for group in range(meta.num_row_groups))
                rows = min(_BATCH_ROWS, max(1, _BATCH_BYTES * meta.num_rows // max(1, size)))
                batches = parquet.iter_batches(rows, columns=self._schema.names, use_threads=False)
                coming: Future[Any] = decoder.submit(next, batches, None)
                while (batch := coming.result()) is not None:
                    coming = decoder.submit(next, batches, None)  # Decoded while this one is written.
                    if batch.num_rows:
                        batch.validate(full=True)
                        paths = self._write(table, batch)
                        check_expansion(self._storage, file, table.size - before)
                        yield number, np.arange(done, done + batch.num_rows), paths
                    done += batch.num_rows
                    progress(f"reading {file.path}", done, meta.num_rows)
                if done != meta.num_rows:
                    raise ValueError(f"it declares {meta.num_rows} rows and holds {done}")

    @contextlib.contextmanager
    def _open(self, file: File) -> Iterator[Any]:
        with self._storage.open(file) as stream:
            try:
                yield self._parquet.ParquetFile(
                    stream, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
                )
            except DataServiceError:
                raise
            except (self._arrow.ArrowException, ValueError, KeyError, OverflowError, OSError) as error:
                if isinstance(error, OSError) and error.errno:
                    raise
                raise ConfigError(f"cannot read {file.path} as Parquet: {error}", file=file.path) from error

    def _plan(self) -> None:
        """Choose the columns, and a type for each that holds its values in every file."""
        arrow, names = self._arrow, list[str]()
        for file in self._files:
            with self._open(file) as parquet:
                schema = parquet.schema_arrow
                present = [name for name in schema.names if not name.startswith("__index_level_")]
                if len(set(present)) < len(present) or not present:
                    raise ValueError(f"its columns must have different names, and are {present}")
                if self._schema is None:
                    named = [self._image_column] if isinstance(self._image_column, str) else []
                    names = list(dict.fromkeys([*(self._wanted or present), *named]))
                    self.classes = _class_names(schema.metadata)
                elif not self._wanted:
                    check_columns(present, names, self._files[0].path)
                check_columns(names, schema.names, file.path)
                kept = arrow.schema([(name, self._simplified(schema.field(name).type)) for name in names])
                self._schema = arrow.unify_schemas([self._schema or kept, kept], promote_options="permissive")
        pictures = [field.name for field in self._schema if self._holds_pictures(field)]
        if self._image_column is not False:
            self.image = self._image_column or ("image" if "image" in pictures else next(iter(pictures), None))  # type: ignore[assignment]
            self.other_images = [name for name in pictures if name != self.image]

    def _simplified(self, kind: Any) -> Any:
        arrow, types = self._arrow, self._arrow.types
        if isinstance(kind, arrow.BaseExtensionType):
            return self._simplified(kind.storage_type)
        if types.is_dictionary(kind):
            return self._simplified(kind.value_type)
        if types.is_string(kind) or types.is_string_view(kind) or types.is_decimal(kind) or types.is_temporal(kind):
            return arrow.int64() if types.is_duration(kind) else arrow.large_string()
        if types.is_binary(kind) or types.is_binary_view(kind) or types.is_fixed_size_binary(kind):
            return arrow.large_binary()
        if types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind):
            return arrow.large_list(kind.value_type)
        return kind

    def _holds_pictures(self, field: Any) -> bool:
        if self._arrow.types.is_struct(field.type):
            is_media = {child.name for child in field.type} == {"bytes", "path"}
            return is_media and not any(word in field.name.lower() for word in ("audio", "video", "pdf"))
        return field.name in ("image", "img") and field.type == self._arrow.large_binary()

    def _write(self, table: ColumnWriter, batch: Any) -> list[str] | None:
        arrow = self._arrow
        columns = {field.name: batch.column(field.name).cast(field.type) for field in self._schema}
        if self.image is None and self._image_column is None:
            texts = {name: column[0].as_py() for name, column in columns.items() if column.type == arrow.large_string()}
            self.image, self._image_column = path_column(texts), False
        paths = None
        for name, column in columns.items():
            if name == self.image and column.type == arrow.large_string():
                paths = [path or "" for path in column.to_pylist()]
            elif name == self.image or name in self.other_images:
                if arrow.types.is_struct(column.type) and self._holds_pictures(self._schema.field(name)):
                    parts = dict(zip((child.name for child in column.type), column.flatten(), strict=True))
                    column = parts["bytes"].cast(arrow.large_binary())
                    if name == self.image and column.null_count:
                        rows = zip(parts["path"].to_pylist(), _nulls(column), strict=True)
                        paths = [str(path or "") if absent else "" for path, absent in rows]
                elif column.type != arrow.large_binary():
                    raise ConfigError(f"image_column is {name!r}, which holds {column.type}, not paths or bytes")
            self._write_column(table, name, column)
        return paths

    def _write_column(self, table: ColumnWriter, name: str, column: Any) -> None:
        arrow, types, kind = self._arrow, self._arrow.types, column.type
        if types.is_floating(kind):
            table.numbers(name, column.to_numpy(zero_copy_only=False), np.zeros(len(column), bool))
        elif types.is_integer(kind) or types.is_boolean(kind):
            filled = column.fill_null(arrow.scalar(0).cast(kind)) if column.null_count else column
            table.numbers(name, filled.to_numpy(zero_copy_only=False), _nulls(column))
        elif kind in (arrow.large_string(), arrow.large_binary()):
            _, offsets, data = column.buffers()
            bounds = np.frombuffer(offsets, np.int64, len(column) + 1, 8 * column.offset)
            cells = memoryview(data or b"").cast("B")[bounds[0] : bounds[-1]]
            is_text = kind == arrow.large_string()
            table.cells(name, "text" if is_text else "bytes", cells, bounds - bounds[0], _nulls(column))
        elif types.is_large_list(kind) and (types.is_integer(kind.value_type) or types.is_floating(kind.value_type)):
            bounds = column.offsets.to_numpy()
            items = column.values[bounds[0] : bounds[-1]]
            if items.null_count and types.is_integer(kind.value_type):
                raise ValueError(f"the column {name!r} has a null inside a list of integers; leave it out with columns")
            values = items.to_numpy(zero_copy_only=False)
            bounds = (bounds - bounds[0]) * values.itemsize
            table.cells(name, "array", values.tobytes(), bounds, _nulls(column), values.dtype.str)
        else:
            # Version 2 of the format has no back-references, so equal values give equal bytes.
            table.records(name, "nested", [marshal.dumps(_plain(value), 2) for value in column.to_pylist()])


def _nulls(column: Any) -> Array:
    nulls: Array = column.is_null().to_numpy(zero_copy_only=False)
    return nulls


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value if value is None or type(value) in (int, float, bool, str, bytes) else str(value)


def _class_names(metadata: dict[bytes, bytes] | None) -> list[str] | None:
    """Return the names that Hugging Face keeps for `label`."""
    try:
        return list(map(str, json.loads((metadata or {})[b"huggingface"])["info"]["features"]["label"]["names"]))
    except (KeyError, TypeError, ValueError):
        return None
