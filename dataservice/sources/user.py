"""A user's own dataset, as it is: anything with `__len__` and `__getitem__`, or with `__iter__`."""

import pickle
import uuid
from collections.abc import Iterator, Sized
from typing import Any

import numpy as np
import xxhash

from dataservice.config import live
from dataservice.config.context import Bound
from dataservice.hashing import digest
from dataservice.seeding import noting_use
from dataservice.sources.base import Source
from dataservice_client.arrays import as_array
from dataservice_client.errors import ConfigError, DatasetChanged
from dataservice_client.wire import Array

_PROGRAM = uuid.uuid4().hex


def _is_iterable(dataset: Any) -> bool:
    # The frameworks' IterableDatasets inherit a `__getitem__` that only raises.
    declared = any(base.__name__ == "IterableDataset" for base in type(dataset).__mro__)
    return declared or not (isinstance(dataset, Sized) and hasattr(dataset, "__getitem__"))


def state_digest(value: Any, bound: Bound) -> str:
    """Identify what a user's object holds, beyond its spec. Only cache keys need this."""
    if not live.is_in(bound.identity()):
        return bound.context.code.version
    try:
        return xxhash.xxh3_128_hexdigest(pickle.dumps(value, 5))
    except Exception:  # It cannot be compared with another program's, so it shares nothing with them.
        return digest(_PROGRAM, repr(bound.identity()))


class UserSource(Source):
    """The dataset may offer `deterministic = True` with a `version`, `collate_fn`, `classes`, `labels` or `targets`."""

    runs_user_code = True

    def __init__(self, dataset: Any, bound: Bound) -> None:
        self.dataset, self._bound = dataset, bound
        self.iterable = _is_iterable(dataset)
        if self.iterable and (not hasattr(dataset, "__iter__") or isinstance(dataset, Iterator)):
            raise ConfigError(
                f"a {type(dataset).__name__} is not a dataset: it needs __len__ and __getitem__, or an __iter__ that "
                "starts afresh on each call"
            )
        self.length = self._measure()
        self.deterministic = self.decodes = getattr(dataset, "deterministic", None) is True and not self.iterable
        classes = getattr(dataset, "classes", None)
        self.classes = [str(name) for name in classes] if isinstance(classes, list | tuple) else None
        declared = getattr(dataset, "version", None)
        declared = declared if isinstance(declared, str | int | float) else None
        registered = bound.context.components.get(bound.component.type)
        spec = live.portable([bound.identity(), registered and [registered.type, registered.args]])
        self.fingerprint = digest(spec, self.length, declared)
        held = state_digest(dataset, bound) if self.deterministic else bound.context.code.version
        self.version = digest(self.fingerprint, str(bound.context.base), held)
        self._reads_batches = hasattr(type(dataset), "__getitems__")
        self._draws = False

    def _measure(self) -> int | None:
        try:
            return len(self.dataset)
        except (TypeError, RuntimeError, NotImplementedError):
            if self.iterable:
                return None
            raise

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, (self._bound, self.fingerprint, self.version)

    def __len__(self) -> int:
        if self.iterable or self.length is None:
            raise ConfigError(f"{type(self.dataset).__name__} is an iterable dataset, which has no random access")
        return self.length

    def read(self, index: int) -> Any:
        return self.dataset.__getitems__([index])[0] if self._reads_batches else self.dataset[index]

    def read_together(self, indices: list[int]) -> list[Any] | None:
        if not self._reads_batches or self._draws:
            return None
        try:
            with noting_use(len(indices) + indices[0]) as used:
                samples = self.dataset.__getitems__(indices)
        except Exception:  # Reading them one by one finds the sample to blame.
            return None
        self._draws = bool(used)
        if not isinstance(samples, list | tuple) or len(samples) != len(indices):
            raise ConfigError(f"{type(self.dataset).__name__}.__getitems__ must return a list with each index's sample")
        return None if self._draws else list(samples)

    def locate(self, index: int) -> str | None:
        listed = getattr(self.dataset, "samples", None)  # As torchvision's and Paddle's folder datasets have it.
        entry = listed[index] if isinstance(listed, list) and 0 <= index < len(listed) else None
        return entry[0] if isinstance(entry, tuple) and entry and isinstance(entry[0], str) else None

    def labels(self, column: str = "label") -> Array | None:
        if column in (getattr(self.dataset, "column_names", None) or ()) and not self.iterable:
            return _as_labels(self.dataset.with_format("numpy", columns=[column])[:][column], self.length)
        names = ("labels", "targets") if column == "label" else (column,)
        found = (_as_labels(getattr(self.dataset, name, None), self.length) for name in names)
        return next((labels for labels in found if labels is not None), None)

    def defaults(self) -> dict[str, Any]:
        collate = getattr(self.dataset, "collate_fn", None)
        return {"collate_fn": collate} if callable(collate) else {}


def _as_labels(values: Any, length: int | None) -> Array | None:
    scalars = isinstance(values, list | tuple) and all(isinstance(value, int | str | np.generic) for value in values)
    array = np.asarray(values) if scalars else as_array(values)
    return array if array is not None and array.shape == (length,) else None


def _rebuild(bound: Bound, fingerprint: str, version: str) -> Source:
    source = Source.build(bound)
    if source.fingerprint != fingerprint:
        raise DatasetChanged(f"the length or version of {bound.component.type} has changed; refresh the dataset")
    source.version = version
    return source
