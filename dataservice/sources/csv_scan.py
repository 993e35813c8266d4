"""Unpacks CSV files into columns: one pass finds each column's type, and a second writes it."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from dataservice.sources.cell_types import CellType, Guess, convert, is_odd
from dataservice.sources.columns import ColumnWriter
from dataservice.sources.csv_rows import CsvFile
from dataservice.sources.lines import line_error
from dataservice.sources.listed_images import path_column
from dataservice.sources.values import check_columns
from dataservice_client.errors import ConfigError
from dataservice_client.wire import Array

_CELLS_AT_ONCE = 1 << 16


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
                    misfit = functools.partial(_is_misfit, kind, decimal)
                    raise self._fault(name, misfit, f"its type is {kind}") from None
            yield number, np.array(lines), list(columns[self.image]) if self.image else None

    def _chunks(self) -> Iterator[tuple[int, Sequence[int], dict[str, Sequence[str]]]]:
        for number, file in enumerate(self._files):
            rows = file.rows()
            while chunk := list(itertools.islice(rows, max(64, _CELLS_AT_ONCE // len(file.names)))):
                lines, cells = zip(*chunk, strict=True)
                columns = dict(zip(file.names, zip(*cells, strict=True), strict=True))
                yield number, lines, {name: columns.get(name) or [""] * len(lines) for name in self._names}

    def _types(self) -> dict[str, tuple[CellType, str]]:
        given: dict[str, CellType] = {**self._given, **({self.image: "text"} if self.image else {})}
        guesses = {name: Guess() for name in self._names if given.get(name, "float") == "float"}
        empty = set(self._files[0].unnamed)
        for _, _, columns in self._chunks():
            for name, guess in guesses.items():
                guess.add(columns[name])
            empty = {name for name in empty if not any(columns.get(name, ()))}
        types: dict[str, tuple[CellType, str]] = {}
        for name in self._names:
            if name not in guesses:
                types[name] = (given[name], ".")
            elif name not in empty:
                try:
                    types[name] = guesses[name].decide(self._decimal, commas_likely=self._files[0].delimiter == ";")
                except ValueError as error:
                    raise self._fault(name, lambda cell: "," in cell or "." in cell, str(error)) from None
                if name in given:
                    types[name] = ("float", types[name][1])
                elif types[name][0] == "text" and guesses[name].is_mostly_numbers:
                    cause = "most of the column is numbers; correct it, or set types, or skip_lines if it is a heading"
                    raise self._fault(name, is_odd, cause)
        return types

    def _fault(self, name: str, is_at_fault: Callable[[str], bool], cause: str) -> ConfigError:
        number, line, cell = next(
            (number, line, cell)
            for number, lines, columns in self._chunks()
            for line, cell in zip(lines, columns[name], strict=True)
            if is_at_fault(cell)
        )
        return line_error(self._files[number].path, line, f"the column {name!r} holds {cell[:200]!r}, but {cause}")


def _is_misfit(kind: CellType, decimal: str, cell: str) -> bool:
    try:
        convert([cell], kind, decimal)
    except ValueError:
        return True
    return False
