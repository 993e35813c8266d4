"""Splits a CSV file, as people save it, into a header and rows."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator

from dataservice.sources.cell_types import is_plain_number
from dataservice.sources.compression import open_unpacked
from dataservice.sources.file import File
from dataservice.sources.lines import LINE_BYTES, decoded_lines, line_error
from dataservice.sources.listed_images import IMAGE_SUFFIXES
from dataservice.sources.storage import Storage
from dataservice_client.errors import ConfigError

Row = tuple[int, list[str]]  # The line that it starts on, and its cells.

_DELIMITERS = ",\t;|"
_SAMPLED_LINES = 200
_DECLARATION = re.compile(r"sep=(.)\s*")


class CsvFile:
    def __init__(
        self,
        storage: Storage,
        file: File,
        delimiter: str | None,
        names: list[str] | None,
        header: bool | None,
        skip_lines: int,
    ) -> None:
        self.path = file.path
        self._storage, self._file, self._skip = storage, file, skip_lines
        head = list(itertools.islice(self._lines(), _SAMPLED_LINES))
        if head and (declared := _DECLARATION.fullmatch(head[0][1])):
            delimiter, self._skip, head = delimiter or declared[1], head[0][0], head[1:]
        self.delimiter = delimiter or self._likeliest_delimiter(head)
        rows = _sample(self.path, head, self.delimiter) or list(itertools.islice(self._split(), 1))
        if not rows:
            raise ConfigError(f"{self.path} holds no row")
        top = 0 if header is not None or names else self._titles(rows)
        self.header_line, self._header = rows[top]
        if header is False or (names and header is None):
            self.header_line, self._header = 0, []
        elif header is None and not _is_header(self._header):
            cause = "this looks like data and not a header; give the columns' names in names, or set header: true"
            raise line_error(self.path, self.header_line, cause)
        width = len(self._header or rows[0][1])
        self.names = names or [name or f"column_{at}" for at, name in enumerate(self._header or [""] * width)]
        self.unnamed = {self.names[at] for at, name in enumerate(self._header) if not name and not names}
        for name, count in Counter(self.names).most_common(1):
            if count > 1:
                raise line_error(self.path, self.header_line or rows[0][0], f"two columns are named {name!r}")

    def rows(self) -> Iterator[Row]:
        width = len(self.names)
        named = max((at + 1 for at, name in enumerate(self.names) if name not in self.unnamed), default=0)
        for number, cells in self._split():
            # Files that were joined together repeat their header.
            if number <= self.header_line or (width > 1 and cells == self._header):
                continue
            if len(cells) != width:
                if len(cells) < named or any(cells[width:]):
                    raise line_error(
                        self.path,
                        number,
                        f"it has {len(cells)} fields, but there are {named} columns: {self.names[:20]}. "
                        f"Quote a field that holds {self.delimiter!r}, or set delimiter or skip_lines",
                    )
                cells = (cells + [""] * width)[:width]
            yield number, cells

    def _lines(self) -> Iterator[tuple[int, str]]:
        with open_unpacked(self._storage, self._file) as stream:
            yield from itertools.islice(decoded_lines(self._file, stream), self._skip, None)

    def _split(self) -> Iterator[Row]:
        return _split(self.path, self._lines(), self.delimiter)

    def _likeliest_delimiter(self, head: list[tuple[int, str]]) -> str:
        """Choose the one that splits the most rows into the same number of fields, a header among them."""
        scores = {}
        for delimiter in _DELIMITERS:
            rows = _sample(self.path, head, delimiter)
            if rows and (width := _usual_width(rows)) > 1:
                even = [cells for _, cells in rows if len(cells) == width]
                scores[delimiter] = (
                    len(even),
                    sum(any(mark in cell for mark in "\t;") for cell in even[0]) == 0,
                    width,
                )
        return max(scores, key=scores.__getitem__, default=",")

    def _titles(self, rows: list[Row]) -> int:
        """Count the rows that fill one cell, above a header that fills more."""
        top = next((at for at, (_, cells) in enumerate(rows) if sum(map(bool, cells)) > 1), 0)
        if not top or not _is_header(rows[top][1]) or _usual_width(rows) == 1:
            return 0
        line, title = rows[0]
        set_apart = len(title) > 1 or not title[0].isidentifier() or rows[top][0] > line + 1
        if not set_apart and all(_is_header(cells) for _, cells in rows[top:]):
            cause = (
                f"{title[0]!r} may be a title, or the header of one column whose values hold {self.delimiter!r}; "
                "set skip_lines, or set delimiter to a character that the values do not hold"
            )
            raise line_error(self.path, line, cause)
        return top


def _usual_width(rows: list[Row]) -> int:
    counts = Counter(len(cells) for _, cells in rows)
    return max(counts, key=lambda width: (counts[width] * min(width, 2), width))


def _is_header(cells: list[str]) -> bool:
    numbers = [cell for cell in cells if is_plain_number(cell.replace(",", ".")) or cell.isdecimal()]
    return not numbers and not any(cell.lower().endswith(IMAGE_SUFFIXES) for cell in cells)


def _sample(path: str, head: list[tuple[int, str]], delimiter: str) -> list[Row]:
    """Return the rows before any fault, such as the sample ending inside a quoted field."""
    rows: list[Row] = []
    try:
        for row in _split(path, head, delimiter):
            rows.append(row)
    except ConfigError:
        pass
    return rows


def _split(path: str, lines: Iterable[tuple[int, str]], delimiter: str) -> Iterator[Row]:
    """Yield the rows that are not blank, without the spaces around any cell that is not in quotes."""
    record: list[tuple[int, str]] = []

    def feed() -> Iterator[str]:
        quotes = 0
        for number, line in lines:
            quotes = (quotes if record else 0) + line.count('"')
            record.append((number, line))
            yield line if quotes % 2 else line.rstrip(" \n" if delimiter == "\t" else " \t\n") + "\n"

    csv.field_size_limit(LINE_BYTES)
    try:
        for cells in csv.reader(feed(), delimiter=delimiter, skipinitialspace=True, strict=True):
            number, raw = record[0] if len(record) == 1 else (record[0][0], "".join(line for _, line in record))
            record.clear()
            if '"' not in raw:
                cells = list(map(str.strip, cells))
            else:
                cells = [
                    bare if (bare := cell.strip()) == cell or '"' + cell.replace('"', '""') + '"' not in raw else cell
                    for cell in cells
                ]
            if any(cells) or '"' in raw:
                yield number, cells
    except csv.Error as error:
        cause = f"its quotes do not pair up ({error}); a quote inside a quoted field is written twice"
        raise line_error(path, record[0][0], cause) from None
