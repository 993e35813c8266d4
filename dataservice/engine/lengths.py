"""The length index: how long each sample is after its transforms. Bucketing and packing are planned from it."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from dataservice import hashing, limits
from dataservice.config.context import Context, progress
from dataservice.config.specs import unknown
from dataservice.hashing import Draws
from dataservice.imaging import Encoded
from dataservice.seeding import seed_globals
from dataservice.sources.base import Source
from dataservice.sources.index import Index, IndexWriter
from dataservice.transforms.base import Transform
from dataservice.transforms.text import Tokenize
from dataservice_client.errors import AccessDenied, ConfigError, DatasetChanged, SampleError, StorageError
from dataservice_client.wire import Array

_TOKEN_FIELDS = ("input_ids", "tokens")
_CHUNK = 1024


def sample_lengths(
    source: Source, transforms: Sequence[Transform], identity: str, field: str | None, context: Context
) -> Array:
    """Return every sample's length of `field` (by default `input_ids`, else `tokens`) after `transforms`.

    `identity` digests the transforms. The array is read-only; it is measured once, saved, and mapped after that.
    """
    for transform in transforms:
        if not transform.deterministic:
            raise ConfigError(
                f"bucketing and packing plan from each sample's length, but the transform {type(transform).__name__} "
                "may change it at random; remove it, or set `deterministic = True` on your own class if that is so"
            )
    if not transforms and field in (None, "tokens") and callable(known := getattr(source, "lengths", None)):
        lengths: Array | None = known()
        if lengths is not None:
            return lengths
    limits.check("the size of the length index in bytes", len(source) * 4, limits.ARRAY_BYTES)

    def build(writer: IndexWriter) -> None:
        measured = np.empty(len(source), np.int32)
        for start in range(0, len(source), _CHUNK):
            stop = min(start + _CHUNK, len(source))
            measured[start:stop] = _measure(source, transforms, field, range(start, stop))
        progress("measuring lengths", len(source), len(source))
        writer.add("lengths", measured)

    version = hashing.digest(source.version, [transform.version for transform in transforms])
    return Index.ensure(context, ["lengths", source.fingerprint, identity, field], version, build)["lengths"]


@contextlib.contextmanager
def blaming(source: Source, index: int) -> Iterator[None]:
    """Turn a failure into a SampleError that names this sample, unless the sample is not at fault."""
    try:
        yield
    except (DatasetChanged, StorageError, AccessDenied, MemoryError):
        raise
    except Exception as error:  # User code may raise anything.
        file = source.locate(index)
        where = f"sample {index} ({file})" if file else f"sample {index}"
        raise SampleError(f"{where}: {type(error).__name__}: {error}", index=index, file=file) from error


def transformed(sample: Any, transforms: Sequence[Transform]) -> Any:
    for transform in transforms:
        sample = transform(sample, Draws(0))
    return sample


def sequence_of(sample: Any, field: str | None) -> Any:
    """Return the sample's field. By default, a sample that is no mapping is itself the sequence."""
    if isinstance(sample, Mapping):
        for name in [field] if field else _TOKEN_FIELDS:
            if name in sample:
                return sample[name]
        if field:
            raise ConfigError(unknown("field", field, map(str, sample)))
        raise ConfigError(f"it has {list(sample)}, but neither input_ids nor tokens; add the transform Tokenize")
    if isinstance(sample, tuple | list) and field and field.isdecimal():
        return sample[int(field)]
    if field or isinstance(sample, tuple):
        raise ConfigError(f"it is a {type(sample).__name__}, not a mapping with {field or 'input_ids or tokens'}")
    return sample


def _measure(source: Source, transforms: Sequence[Transform], field: str | None, indices: range) -> list[int]:
    last = transforms[-1] if transforms else None
    tokenize = last if isinstance(last, Tokenize) and field in (None, "input_ids", "labels") else None
    runs_user_code = source.runs_user_code or any(transform.runs_user_code for transform in transforms)
    source.prefetch(np.arange(indices.start, indices.stop))
    lengths, waiting = [], []
    for index in indices:
        if runs_user_code or index % 64 == 0:
            progress("measuring lengths", index, len(source))
        with blaming(source, index):
            if runs_user_code:
                seed_globals(hashing.key("lengths", index))
            # No image is decoded unless a transform may look at it.
            sample = source[index] if len(transforms) > bool(tokenize) else source.read(index)
            if tokenize:
                waiting.append(transformed(sample, transforms[:-1]))
            else:
                sequence = sequence_of(transformed(sample, transforms), field)
                lengths.append(sequence.size()[0] if isinstance(sequence, Encoded) else len(sequence))
    if not tokenize:
        return lengths
    with contextlib.suppress(Exception):  # One at a time, the sample at fault is found.
        return tokenize.lengths(waiting)
    for index, sample in zip(indices, waiting, strict=True):
        with blaming(source, index):
            lengths.append(len(tokenize(sample, Draws(0))["input_ids"]))
    return lengths
