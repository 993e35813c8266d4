"""The rows of a batch on their way through a pipeline, and what becomes of those that fail."""

import itertools
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from dataservice import limits
from dataservice.config.redaction import scrubbed
from dataservice.hashing import Indices, Keys
from dataservice.imaging import Encoded
from dataservice.sources.base import Source
from dataservice_client.errors import (
    ConfigError,
    DataServiceError,
    DatasetChanged,
    DecodeError,
    LimitExceeded,
    SampleError,
    StorageError,
)

NO_SAMPLE = -1
_OUTAGES = (TimeoutError, ConnectionError, MemoryError)
_TRIES = 3


class Watch:
    """Where a worker writes the sample that it is on, for the server to read if it dies or hangs."""

    cell = memoryview(bytearray(8)).cast("q")


def sample_error(dataset: str, source: Source, index: int, error: BaseException) -> DataServiceError:
    """Say which sample failed, and keep the cause. A fault that is not the sample's own keeps its type."""
    file = source.locate(index)
    cause = error.message if isinstance(error, DataServiceError) else f"{type(error).__name__}: {error}"
    cause, file = scrubbed(cause), scrubbed(file)
    details: dict[str, Any] = {"dataset": dataset, "index": index, "file": file, "cause": type(error).__name__}
    if not isinstance(error, DataServiceError):
        details["traceback"] = "".join(traceback.format_exception(error))
    kind = type(error) if isinstance(error, DatasetChanged | StorageError | LimitExceeded) else SampleError
    return kind(f"sample {index} of {dataset!r}{f' ({file})' if file else ''}: {cause}", **details)


def _weight(sample: Any) -> int:
    parts = sample.values() if isinstance(sample, dict) else sample if isinstance(sample, tuple | list) else [sample]
    return sum(len(part.data) if isinstance(part, Encoded) else getattr(part, "nbytes", 0) for part in parts)


@dataclass
class Faults:
    """Raises a sample's error, or notes it if it may be skipped."""

    dataset: str
    source: Source
    skip: bool
    skipped: list[dict[str, Any]] = field(default_factory=list)

    def handle(self, index: int, error: BaseException, *, users: bool) -> None:
        named = sample_error(self.dataset, self.source, index, error)
        users = users and not isinstance(error, (DataServiceError, *_OUTAGES))
        if not self.skip or not (users or isinstance(error, DecodeError)):
            raise named from error
        self.skipped.append(named.to_json())


@dataclass
class Rows:
    indices: Indices
    keys: Keys
    places: Indices
    """Each row's number in the batch as planned."""
    samples: list[Any]
    faults: Faults

    def __len__(self) -> int:
        return len(self.indices)

    def select(self, chosen: Any) -> "Rows":
        """Return the rows where `chosen`, a mask, is true."""
        samples = list(itertools.compress(self.samples, chosen))
        return Rows(self.indices[chosen], self.keys[chosen], self.places[chosen], samples, self.faults)

    def joined(self, other: "Rows") -> "Rows":
        """Return the rows of both, in the batch's order."""
        pairs: Any = (self.indices, other.indices), (self.keys, other.keys), (self.places, other.places)
        order = np.argsort(np.concatenate(pairs[2]))
        samples = self.samples + other.samples
        indices, keys, places = (np.concatenate(pair)[order] for pair in pairs)
        return Rows(indices, keys, places, [samples[row] for row in order.tolist()], self.faults)

    def map(self, function: Callable[[int, int, Any], Any], *, users: bool = False) -> "Rows":
        """Replace each sample with `function(row, index, sample)`. `users` says that it runs user code."""
        cell, samples, failed = Watch.cell, self.samples, []
        check_at = 15 if len(self) > 1024 else -1  # An impossible batch is refused before it has filled the memory.
        for row, index in enumerate(self.indices.tolist()):
            cell[0] = index
            try:
                samples[row] = function(row, index, samples[row])
            except (Exception, SystemExit) as error:  # User code may raise anything.
                if not self._recover(function, row, index, error, users=users):
                    failed.append(row)
            if row == check_at:
                smallest = min(map(_weight, samples[: row + 1]))
                limits.check("the size of a batch's samples in bytes", len(self) * smallest, 4 * limits.BATCH_BYTES)
        cell[0] = NO_SAMPLE
        return self.select(~np.isin(np.arange(len(self)), failed)) if failed else self

    def _recover(
        self, function: Callable[[int, int, Any], Any], row: int, index: int, error: BaseException, *, users: bool
    ) -> bool:
        for _ in range(_TRIES - 1):
            if not isinstance(error, _OUTAGES):
                break
            try:
                self.samples[row] = function(row, index, self.samples[row])
            except Exception as again:
                error = again
            else:
                return True
        self.faults.handle(index, error, users=users)
        return False

    def blame(self, error: ConfigError | LimitExceeded) -> DataServiceError:
        """Name the sample behind a batch-wide step's error."""
        if "row" not in error.details:
            return error
        return sample_error(self.faults.dataset, self.faults.source, int(self.indices[error.details["row"]]), error)
