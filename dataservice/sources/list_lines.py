"""Splits the lines of a list file into a path and a label."""

import csv
import re
from collections.abc import Callable, Iterable, Iterator

from dataservice.sources.lines import line_error, listed_path
from dataservice.sources.listed_images import IMAGE_SUFFIXES

_SUFFIX = "(?:" + "|".join(map(re.escape, IMAGE_SUFFIXES)) + ")"
_PATH_END = re.compile(_SUFFIX + r"(?=[\s,;|]|$)", re.IGNORECASE)
_HEADING_LINES = 10


def split_lines(
    path: str, lines: Iterable[tuple[int, str]], exists: Callable[[str], bool]
) -> Iterator[tuple[int, str, str | None]]:
    """Yield the line number, path and label of each row, after any title and header lines."""
    rows = ((number, line) for number, line in lines if line.strip(" \t,;"))
    leading = []
    for number, line in rows:
        leading.append((number, line))
        if _PATH_END.search(line.replace('"', " ")):
            # What comes before the first image is a heading, unless it might be a row whose path has no suffix.
            leading = [row for row in leading[:-1] if _may_be_a_row(row[1], exists)] + leading[-1:]
            break
        if len(leading) > _HEADING_LINES:
            break
    for part in (leading, rows):
        for number, line in part:
            try:
                name, label = split_line(line)
            except (ValueError, csv.Error) as error:
                raise line_error(path, number, f"cannot read {line[:200]!r}: {error}") from None
            yield number, listed_path(name), label


def split_line(line: str) -> tuple[str, str | None]:
    line = line.lstrip(" ").rstrip()
    if line.startswith('"'):
        after = line.partition('"')[2].replace('""', "").partition('"')[2]
        fields = _quoted(line, after[:1] or ",")
    elif "\t" in line:
        name, _, rest = line.partition("\t")
        fields = [name, *rest.strip().split("\t")]
    else:
        fields = _without_tab(line)
    if len(fields) > 2:
        raise ValueError(
            f"it has {len(fields)} fields, not a path and a label; put a tab between those two, or use Csv"
        )
    if not fields[0].strip():
        raise ValueError("its path is empty")
    return fields[0], fields[1].strip() if len(fields) == 2 else None


def _without_tab(line: str) -> list[str]:
    ends = [match.end() for match in _PATH_END.finditer(line)]
    if len(ends) > 1:
        raise ValueError("it is unclear where its path ends; put a tab between the path and the label")
    separator = re.search("[,;|]", line) or re.search(r"\s", line)
    end = ends[0] if ends else separator.start() if separator else len(line)
    name, rest = line[:end], line[end:].strip()
    if rest and rest[0] in ",;|":
        return [name, *_quoted(rest, rest[0])[1:]]
    if not ends and len(rest.split()) > 1:
        raise ValueError("it is unclear where its path ends; put a tab between the path and the label")
    return [name, rest] if rest else [name]


def _quoted(text: str, delimiter: str) -> list[str]:
    fields = next(csv.reader([text], delimiter=delimiter, skipinitialspace=True, strict=True))
    while len(fields) > 1 and not fields[-1]:
        fields.pop()
    return fields


def _may_be_a_row(line: str, exists: Callable[[str], bool]) -> bool:
    try:
        name, label = split_line(line)
    except (ValueError, csv.Error):
        return False
    name = listed_path(name)
    like_a_file = any(mark in name for mark in "/._0123456789") and " " not in name
    return (like_a_file and (label or "").isdecimal()) or exists(name)
