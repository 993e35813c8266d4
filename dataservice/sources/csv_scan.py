"""Unpacks CSV files into columns: one pass finds each column's type, and a second writes it."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from dataservice.sources.cell_types import CellType, Guess, convert, is_number, is_present
from dataservice.sources.columns import ColumnWriter
from dataservice.sources.csv_rows import CsvFile
from dataservice.sources.lines import line_error
from dataservice.sources.listed_images import path_column
from dataservice.sources.values import check_columns
from dataservice_client.wire import Array

_CELLS_AT_ONCE = 1 << 16
_TELLING_ROWS = 4


class CsvScan:
    def __init__(
        self,
        files: list[CsvFile],
        columns: list[str] | None,
        image_column: str | bool | None,
        types: dict[str, CellType],
        decimal: str | None,
    ) -> None:
        self._files, self._given, self._decimal, self._image_column = files, types, decimal, image_column
        self.image = image_column if isinstance(image_column, str) else None
        self.other_images: list[str] = []
        self.classes: list[str] | None = None
        self._names = list(dict.fromkeys([*(columns or files[0].names), *([self.image] if self.image else [])]))
        for file in files:
            check_columns(
                [*(name for name in self._names if name not in files[0].unnamed), *types], file.names, file.path
            )
            if not columns:
                check_columns([name for name in file.names if name not in file.unnamed], self._names, files[0].path)

    def run(self, table: ColumnWriter) -> Iterator[tuple[int, Array, list[str] | None]]:
        """Write some rows, then yield the number of their file, their lines, and their image paths if any."""
        types = self._types()
        for number, lines, columns in self._chunks():
            if self.image is None and self._image_column is None:
                self.image, self._image_column = path_column({name: columns[name][0] for name in types}), False
            for name, (kind, decimal) in types.items():
                if kind == "text":
                    table.records(name, "text", list(map(str.encode, columns[name])))
                    continue
                try:
                    table.numbers(name, *convert(columns[name], kind, decimal))
                except ValueError:
                    for line, cell in zip(lines, columns[name], strict=True):
                        try:
                            convert([cell], kind, decimal)
                        except ValueError:
                            cause = f"the column {name!r} is {kind}, but holds {cell[:200]!r}"
                            raise line_error(self._files[number].path, line, cause) from None
            yield number, np.array(lines), list(columns[self.image]) if self.image else None

    def _chunks(self) -> Iterator[tuple[int, Sequence[int], dict[str, Sequence[str]]]]:
        for number, file in enumerate(self._files):
            rows = file.rows()
            while chunk := list(itertools.islice(rows, max(64, _CELLS_AT_ONCE // len(file.names)))):
                lines, cells = zip(*chunk, strict=True)
                columns = dict(zip(file.names, zip(*cells, strict=True), strict=True))
                yield number, lines, {name: columns.get(name) or [""] * len(lines) for name in self._names}

    def _types(self) -> dict[str, tuple[CellType, str]]:
        guesses = {name: Guess() for name in self._names}
        filled: set[str] = set()
        first: tuple[str, int, dict[str, str]] | None = None
        count = 0
        for number, lines, columns in self._chunks():
            # The first row is judged last: if it alone is text, it is the real header.
            for name, cells in columns.items():
                guesses[name].add(cells if first else cells[1:])
                if any(cells):
                    filled.add(name)
            first = first or (self._files[number].path, lines[0], {name: cells[0] for name, cells in columns.items()})
            count += len(lines)
        if first is None:
            return {}
        path, line, row = first
        types: dict[str, tuple[CellType, str]] = {}
        for name, guess in guesses.items():
            if name in self._given or name == self.image:
                types[name] = (self._given.get(name, "text"), self._decimal or ".")
                continue
            if name in self._files[0].unnamed and name not in filled:
                continue
            cell, numeric = row[name], guess.seen and guess.spellings & {"int", "float"}
            if numeric and count >= _TELLING_ROWS and is_present(cell) and not is_number(cell) and cell[0].isalpha():
                cause = (
                    f"the column {name!r} holds numbers, but {cell[:200]!r} here. "
                    "If this is the header, set skip_lines to pass over what is above it; otherwise set types"
                )
                raise line_error(path, line, cause)
            guess.add([cell])
            try:
                types[name] = guess.decide(self._decimal, commas_likely=self._files[0].delimiter == ";")
            except ValueError as error:
                raise line_error(path, line, f"the column {name!r} begins with {cell!r}, and {error}") from None
        return types
