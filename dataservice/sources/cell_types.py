"""Decides whether a column of text holds numbers, without changing what any cell says."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import filterfalse
from typing import Literal

import numpy as np

from dataservice_client.wire import Array

CellType = Literal["int", "float", "bool", "text"]

INTEGER = re.compile(r"-?(0|[1-9][0-9]{0,17})")
"""No leading zero or plus, which mark a code or a telephone number, and few enough digits for int64."""

_EXPONENT = r"([eE][-+]?[0-9]{1,3})?|-?(?i:inf|infinity)"
_SPELLINGS = {
    "int": INTEGER,
    "float": re.compile(rf"-?((0|[1-9][0-9]{{0,14}})(\.[0-9]*)?|\.[0-9]+){_EXPONENT}"),
    "bool": re.compile(r"(?i:true|false)"),
    "comma": re.compile(rf"-?(0|[1-9][0-9]{{0,14}})(,[0-9]+)?{_EXPONENT}"),
    "grouped": re.compile(r"-?(0|[1-9][0-9]{0,2}(,[0-9]{3})*)(\.[0-9]+)?"),
    "dotted": re.compile(r"-?(0|[1-9][0-9]{0,2}(\.[0-9]{3})*)(,[0-9]+)?"),
}
_CODE = re.compile(r"0[0-9]+|\+[0-9]+|[0-9]{19,}")
_ABSENT = frozenset(("", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "None"))
_TRUTH = {"true": True, "false": False, "1": True, "0": False}


class Guess:
    """What the cells seen so far have in common."""

    def __init__(self) -> None:
        self._spellings = set(_SPELLINGS)
        self._numbers = self._others = 0
        self._has_codes = False

    def add(self, cells: Sequence[str]) -> None:
        if self._has_codes:
            return
        counts = Counter(cells)
        present = counts.keys() - _ABSENT
        self._spellings = {name for name in self._spellings if all(map(_SPELLINGS[name].fullmatch, present))}
        others = set() if self._spellings & {"int", "float"} else set(filterfalse(is_plain_number, present))
        self._has_codes = any(map(_CODE.fullmatch, others))
        self._others += sum(map(counts.__getitem__, others))
        self._numbers += sum(map(counts.__getitem__, present - others))

    @property
    def is_mostly_numbers(self) -> bool:
        """Whether the cells that are not numbers are more likely slips than a sign that the column is text."""
        return not self._has_codes and self._numbers >= 3 * self._others > 0

    def decide(self, decimal: str | None, *, commas_likely: bool) -> tuple[CellType, str]:
        """Return the column's type and its decimal mark. Raises ValueError if it may be read in two ways."""
        fits = self._spellings if self._numbers + self._others and not self._has_codes else set()
        if "int" in fits or "bool" in fits:
            return "int" if "int" in fits else "bool", "."
        with_point, with_comma = bool(fits & {"float", "grouped"}), bool(fits & {"comma", "dotted"})
        if decimal:
            return "float" if (with_point if decimal == "." else with_comma) else "text", decimal
        if "float" in fits and not (commas_likely and with_comma):
            return "float", "."
        if not commas_likely:
            return "text", "."
        if with_point and with_comma:
            raise ValueError(
                "its marks may be decimal marks or part thousands; set decimal to '.' or ',', or set types"
            )
        return ("float", ",") if with_comma else ("text", ".")


def is_plain_number(cell: str) -> bool:
    return bool(_SPELLINGS["float"].fullmatch(cell) or INTEGER.fullmatch(cell))


def is_odd(cell: str) -> bool:
    """Whether a cell is out of place in a column of numbers."""
    return cell not in _ABSENT and not is_plain_number(cell)


def convert(cells: Sequence[str], kind: CellType, decimal: str) -> tuple[Array, Array]:
    """Return the values, and where there is none. Raises ValueError if a cell is not of this type."""
    absent = np.fromiter(map(_ABSENT.__contains__, cells), bool, len(cells))
    if absent.any():
        cells = [("nan" if kind == "float" else "0") if cell in _ABSENT else cell for cell in cells]
    try:
        if kind == "float":
            marks = str.maketrans({".": None, ",": "."} if decimal == "," else {",": None})
            if marked := [cell for cell in cells if "," in cell or (decimal == "," and "." in cell)]:
                spellings = ("comma", "dotted") if decimal == "," else ("grouped",)
                if not all(any(_SPELLINGS[name].fullmatch(cell) for name in spellings) for cell in marked):
                    raise ValueError("misplaced mark")
                cells = [cell.translate(marks) for cell in cells]
            return np.fromiter(map(float, cells), np.float64, len(cells)), np.zeros(len(cells), bool)
        if kind == "int":
            return np.fromiter(map(int, cells), np.int64, len(cells)), absent
        return np.array([_TRUTH[cell.lower()] for cell in cells], bool), absent
    except (KeyError, OverflowError) as error:
        raise ValueError(str(error)) from error
