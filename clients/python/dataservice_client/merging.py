"""Puts the rows that several replicas made of one step into the frame that one server would have made."""

from collections.abc import Callable
from typing import Any

import numpy as np

from .finish import Allocate
from .frames import Frame
from .wire import Array


class Unmergeable(Exception):
    """The parts differ in structure, shape or dtype. Only collating all of the samples gives the batch or its error."""


def merge(parts: list[Frame], allocate: Allocate) -> Frame:
    info = {name: value for name, value in parts[0].info.items() if name not in ("rows", "skipped", "skipped_rows")}
    skipped = [
        pair
        for part in parts
        for pair in zip(part.info.get("skipped_rows", ()), part.info.get("skipped", ()), strict=True)
    ]
    if skipped:
        info["skipped"] = [sample for _, sample in sorted(skipped, key=lambda pair: pair[0])]
    # The first sample decides the order of keys and the kind of sequence, so its part leads.
    real = sorted((part for part in parts if part.info["rows"]), key=lambda part: part.info["rows"][0])
    if not real:
        spare = next(part for part in parts if len(part.indices))
        return Frame("batch", info, spare.batch, spare.steps, spare.indices, spare.valid, spare.size)
    rows = _Rows([part.info["rows"] for part in real], allocate)
    return Frame(
        "batch",
        info,
        rows.batch([part.batch for part in real]),
        rows.steps([part.steps for part in real]),
        rows.array([part.indices for part in real]),
        rows.array([part.valid for part in real]),
        sum(part.size for part in real),
    )


def _each(values: list[Any], join: Callable[[list[Any]], Any]) -> Any:
    """Join mappings key by key, or sequences item by item."""
    first = values[0]
    if isinstance(first, dict) and all(isinstance(value, dict) and value.keys() == first.keys() for value in values):
        return type(first)({name: join([value[name] for value in values]) for name in first})
    if all(isinstance(value, list | tuple) and len(value) == len(first) for value in values):
        items = [join(list(column)) for column in zip(*values, strict=True)]
        return first._make(items) if hasattr(first, "_make") else type(first)(items)
    raise Unmergeable


def _is_listed(value: Any) -> bool:
    """Collation lists strings and bytes. Any other list is the samples' own structure, with a batch in each place."""
    return type(value) is list and bool(value) and isinstance(value[0], str | bytes)


class _Rows:
    def __init__(self, places: list[list[int]], allocate: Allocate) -> None:
        taken = np.sort(np.concatenate(places))
        self._rows = [taken.searchsorted(each) for each in places]  # Closes the gaps that skipped samples left.
        self._count, self._allocate = len(taken), allocate

    def array(self, values: list[Any]) -> Array:
        first = values[0]
        for value, rows in zip(values, self._rows, strict=True):
            if type(value) is not np.ndarray or (value.dtype, value.shape) != (
                first.dtype,
                (len(rows), *first.shape[1:]),
            ):
                raise Unmergeable
        out: Array = self._allocate((self._count, *first.shape[1:]), first.dtype)
        for value, rows in zip(values, self._rows, strict=True):
            out[rows] = value
        return out

    def batch(self, values: list[Any]) -> Any:
        if type(values[0]) is np.ndarray:
            return self.array(values)
        if not any(map(_is_listed, values)):
            return _each(values, self.batch)
        out: list[Any] = [None] * self._count
        for value, rows in zip(values, self._rows, strict=True):
            if not _is_listed(value) or len(value) != len(rows):
                raise Unmergeable
            for row, item in zip(rows.tolist(), value, strict=True):
                out[row] = item
        return out

    def steps(self, values: list[Any]) -> Any:
        """In finishing steps, arrays have a row for each sample, and all else is common to the batch."""
        first = values[0]
        if type(first) is np.ndarray:
            return self.array(values)
        if isinstance(first, dict | list | tuple):
            return _each(values, self.steps)
        if any(repr(value) != repr(first) for value in values):  # NaN is a fair value to erase with.
            raise Unmergeable
        return first
