"""Field values that several formats share."""

from collections.abc import Iterable, Sequence
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from dataservice.config.specs import unknown
from dataservice_client.errors import ConfigError
from dataservice_client.wire import Array

ColumnNames = Annotated[list[str], Field(min_length=1, max_length=65_536)] | None


def arrayed(value: Any) -> Any:
    """Turn a rectangular list of numbers into an array, which collates on a new first axis."""
    first = value
    while type(first) is list and first:
        first = first[0]
    if first is value or type(first) not in (int, float, bool):
        return value
    try:
        array = np.array(value)
    except ValueError:
        return value
    # Integers past int64 would otherwise turn into rounded floats.
    rounded = array.dtype.kind == "f" and array.size and np.abs(array).max() >= 2.0**63 and type(first) is int
    return array if array.dtype.kind in "bif" and not rounded else value


def as_labels(values: Sequence[Any]) -> Array | None:
    """Return one class for each sample, if the values are all numbers of one type or all text."""
    kinds = set(map(type, values))
    if kinds == {str}:
        return np.array(values, object)
    labels = np.array(values) if kinds in ({int}, {bool}, {float}) else None
    return labels if labels is not None and labels.dtype.kind in "bif" else None


def check_columns(wanted: Iterable[str], present: Sequence[str], path: str) -> None:
    for name in wanted:
        if name not in present:
            raise ConfigError(f"{path}: {unknown('column', name, present)}")
