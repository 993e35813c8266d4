"""Sequence packing: a fixed map from documents to rows of one length, which is then a source like any other."""

import bisect
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dataservice import hashing, limits
from dataservice.config.context import Context, progress
from dataservice.config.specs import PackSpec
from dataservice.engine.lengths import blaming, sample_lengths, sequence_of, transformed
from dataservice.hashing import Indices
from dataservice.sources.base import Source
from dataservice.sources.index import Index, IndexWriter, checksum
from dataservice.transforms.base import Transform
from dataservice.transforms.text import IGNORED
from dataservice_client.arrays import as_array
from dataservice_client.errors import ConfigError, DatasetChanged
from dataservice_client.wire import Array

_PLAN = 1  # Raise it when documents would go to other rows: saved states count rows.
_MAX_PIECES = 1 << 27
_STORED_FROM_ROWS = 4  # A document this many rows long is stored, or each of its rows would tokenise all of it.


def _counting(counts: Array) -> Indices:
    """Return 0 to count - 1 for each count, end to end."""
    counted = np.arange(int(counts.sum()))
    counted -= np.repeat(np.cumsum(counts) - counts, counts)
    return counted


def assign_rows(sizes: Indices, capacity: int) -> Indices:
    """Return a row for each size from 1 to `capacity`, by first fit decreasing. Rows go in order of their first member.

    A row takes the longest that fits until nothing does. That pattern is repeated for as long as its sizes last, so
    the loop runs about once for each distinct size, however many documents there are.
    """
    distinct, counts = np.unique(sizes, return_counts=True)
    available: list[int] = distinct.tolist()
    left = dict(zip(available, counts.tolist(), strict=True))
    runs: list[tuple[int, int, int, int]] = []  # Size, first row, number of rows, uses in each.
    row_count = 0
    while available:
        pattern, room, end = [], capacity, len(available)
        while (end := bisect.bisect_right(available, room, hi=end) - 1) >= 0:
            size = available[end]
            uses = min(left[size], room // size)
            pattern.append((end, size, uses))
            room -= size * uses
        repeats = min(left[size] // uses for _, size, uses in pattern)
        for at, size, uses in pattern:
            runs.append((size, row_count, repeats, uses))
            left[size] -= repeats * uses
            if not left[size]:
                del available[at]
        row_count += repeats
    _, firsts, spans, used = np.array(sorted(runs), np.int64).T
    members = spans * used
    rows = np.empty(len(sizes), np.int64)
    by_size = np.argsort(sizes.astype(np.min_scalar_type(capacity)), kind="stable")  # A radix sort, up to 16 bits.
    rows[by_size] = np.repeat(firsts, members) + _counting(members) % np.repeat(spans, members)
    earliest = np.full(row_count, len(sizes))
    np.minimum.at(earliest, rows, np.arange(len(sizes)))
    renumbered = np.empty(row_count, np.int64)
    renumbered[np.argsort(earliest)] = np.arange(row_count)
    return renumbered[rows]


class Packed(Source):
    """The documents of `source`, after `transforms`, joined into rows of `spec.length` tokens.

    A row has `input_ids`, `labels` and `position_ids`. Positions restart with each document, and with the padding.
    The label of each document's first token is ignored, since the token before it belongs to another.
    """

    def __init__(
        self, source: Source, transforms: Sequence[Transform], identity: str, spec: PackSpec, context: Context
    ) -> None:
        self._source, self._transforms, self._spec = source, list(transforms), spec
        self.deterministic = source.deterministic
        self.decodes = source.decodes or bool(transforms)
        self.runs_user_code = source.runs_user_code or any(transform.runs_user_code for transform in transforms)
        recipe = ["Packed", _PLAN, identity, [transform.version for transform in transforms], spec.model_dump()]
        family = hashing.digest(source.fingerprint, recipe)
        self.version = hashing.digest(source.version, recipe)
        lengths = sample_lengths(source, transforms, identity, None, context)
        self._plan = Index.ensure(context, family, self.version, lambda writer: self._build(writer, lengths))
        # An edit that kept the sizes of the files can still move documents to other rows.
        self.fingerprint = hashing.digest(family, self._plan.meta["lengths"])
        self._rows = len(self._plan["bounds"]) - 1

    def _build(self, writer: IndexWriter, lengths: Array) -> None:
        progress("packing", 0, len(lengths))
        limits.check("the number of samples to pack", len(lengths), _MAX_PIECES)
        writer.meta["lengths"] = checksum(lengths.astype(np.int64))
        capacity, rule = self._spec.length, self._spec.overlong
        overlong = lengths > capacity
        if rule == "error" and overlong.any():
            first = int(overlong.argmax())
            file = self._source.locate(first)
            where = f"sample {first} ({file})" if file else f"sample {first}"
            raise ConfigError(
                f"pack.length is {capacity}, but {where} has {lengths[first]} tokens; "
                f"{overlong.sum()} samples are too long, and the longest has {lengths.max()}. "
                "Raise pack.length, or set pack.overlong to truncate, split or drop"
            )
        kept = lengths.astype(np.int64)
        if rule != "split":
            kept[overlong] = capacity if rule == "truncate" else 0
        pieces = -(-kept // capacity)
        limits.check("the number of pieces to pack", int(pieces.sum()), _MAX_PIECES)
        if not pieces.any():
            raise ConfigError(f"nothing is left to pack: each of the {len(lengths)} samples is empty or was dropped")
        documents = np.repeat(np.arange(len(kept)), pieces)
        starts = _counting(pieces) * capacity
        rows = assign_rows(np.minimum(kept[documents] - starts, capacity), capacity)
        order = np.argsort(rows, kind="stable")
        documents, starts = documents[order], starts[order]
        writer.add("pieces", np.stack([documents, starts, lengths[documents]], axis=1))
        writer.add("bounds", np.concatenate([[0], np.cumsum(np.bincount(rows))]))
        worth_storing = bool(self._transforms) and self.deterministic
        stored = np.flatnonzero(worth_storing & (kept > 0) & (lengths >= _STORED_FROM_ROWS * capacity))
        writer.add("stored", stored)
        writer.add("stored_at", np.cumsum(kept[stored]) - kept[stored])
        for document in stored.tolist():
            progress("packing", document, len(lengths))
            tokens = np.stack(self._tokens(document, int(lengths[document])), axis=1, dtype=np.int64)
            writer.append("tokens", tokens[: kept[document]].tobytes())
        progress("packing", len(lengths), len(lengths))

    def __len__(self) -> int:
        return self._rows

    def pieces(self, index: int) -> Array:
        """Return what a row holds: for each piece its document, its first token there, and the document's length."""
        bounds = self._plan["bounds"]
        return self._plan["pieces"][bounds.item(index) : bounds.item(index + 1)]

    def read(self, index: int) -> dict[str, Array]:
        capacity = self._spec.length
        ids, labels, positions = np.empty((3, capacity), np.int64)
        counting, stored = np.arange(capacity), self._plan["stored"]
        at = 0
        for document, start, length in self.pieces(index).tolist():
            size = min(length - start, capacity)
            if len(stored) and (slot := stored.searchsorted(document)) < len(stored) and stored[slot] == document:
                tokens, targets = self._plan["tokens"].view(np.int64).reshape(-1, 2)[self._plan["stored_at"][slot] :].T
            else:
                tokens, targets = self._tokens(document, length)
            ids[at : at + size] = tokens[start : start + size]
            labels[at : at + size] = targets[start : start + size]
            labels[at] = IGNORED
            positions[at : at + size] = counting[:size]
            at += size
        ids[at:], labels[at:], positions[at:] = self._spec.pad_id, IGNORED, counting[: capacity - at]
        return {"input_ids": ids, "labels": labels, "position_ids": positions}

    def _tokens(self, document: int, length: int) -> tuple[Array, Array]:
        with blaming(self._source, document):
            sample = transformed(self._source[document], self._transforms)
            ids = labels = _integers(sequence_of(sample, None), "tokens")
            if isinstance(sample, Mapping) and "labels" in sample:
                labels = _integers(sample["labels"], "labels")
                if len(labels) != len(ids):
                    raise ConfigError(f"it has {len(ids)} tokens but {len(labels)} labels")
        if len(ids) != length:
            raise DatasetChanged(
                f"sample {document} has {len(ids)} tokens, but had {length} when the packing was planned; "
                "a packed dataset must give the same lengths every time",
                index=document,
            )
        return ids, labels

    def prefetch(self, indices: Indices) -> None:
        if len(indices):
            self._source.prefetch(np.concatenate([self.pieces(index)[:, 0] for index in indices.tolist()]))

    def locate(self, index: int) -> str:
        documents = self.pieces(index)[:, 0].tolist()
        return f"packed from the samples {', '.join(map(str, documents[:32]))}{' and more' * (len(documents) > 32)}"


def _integers(sequence: Any, what: str) -> Array:
    array = as_array(sequence)
    array = np.asarray(sequence) if array is None else array
    if array.ndim != 1 or array.dtype.kind not in "iu":
        raise ConfigError(
            f"its {what} must be a list of integers to be packed, not {array.dtype} of shape {array.shape}"
        )
    return array
