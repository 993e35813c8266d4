"""WebDataset: tar files in which the members that share a name make one sample."""

import functools
import gzip
import io
import os
import zlib
from array import array
from collections.abc import Iterable
from typing import Any

import numpy as np
import pydantic_core

from dataservice import hashing, limits
from dataservice.config.context import Context, progress
from dataservice.hashing import Indices
from dataservice.imaging import Encoded
from dataservice.sources.arrays import from_npy
from dataservice.sources.base import Source
from dataservice.sources.compression import open_unpacked, with_compressed
from dataservice.sources.file import is_hidden
from dataservice.sources.index import Index, IndexWriter, checksum
from dataservice.sources.listed_images import IMAGE_SUFFIXES, MinSide
from dataservice.sources.listing import Listing
from dataservice.sources.patterns import Paths, find
from dataservice.sources.shards import COPIES, IN_PLACE, Shards
from dataservice.sources.storage import Storage
from dataservice.sources.tar_scan import Member, members
from dataservice.sources.values import ColumnNames, arrayed, check_columns
from dataservice_client.errors import ConfigError, DecodeError
from dataservice_client.wire import Array

KEY = "__key__"

_EXTENSIONS = 4096
_GAP_BYTES = 16 << 10  # A sample's members are read together, if no more than this lies between them.


class WebDataset(Source):
    """Tar shards, compressed or not, in which `0001.jpg` and `0001.cls` are one sample. Nothing is unpickled.

    `path` may be a brace pattern such as `train-{000..146}.tar`. A sample's picture is `image` and its `.cls` is
    `label`; other members are fields named after their extensions: `txt` is text, `json` is parsed, `npy` is an
    array, further pictures are decoded, `.gz` is unpacked first, and the rest are bytes. `columns` keeps only those
    fields, and may add `__key__`, the sample's name. `image_column` gives the picture's extension where there are
    several. `decode_min_side` is as in ImageFolder.
    """

    def __init__(
        self,
        path: Paths,
        columns: ColumnNames = None,
        image_column: str | None = None,
        decode_min_side: MinSide = None,
        *,
        context: Context,
    ) -> None:
        storage = Storage(context)
        inputs = find(storage, path, (*with_compressed(".tar"), ".tgz"))
        build = functools.partial(_build, storage, inputs)
        self._index = Index.ensure(context, ["WebDataset", inputs.root, path], inputs.version, build)
        self._shards = Shards(storage, self._index, inputs)
        self._length, self._min_side = len(self._index["samples"]) - 1, decode_min_side
        self._extensions: list[str] = self._index.meta["extensions"]
        if image_column:
            check_columns([image_column], self._extensions, inputs.name(0))
        fields = _fields(self._extensions, image_column)
        check_columns(columns or (), [*fields, *self._extensions, KEY], inputs.name(0))
        self._fields = [
            field if columns is None or field in columns or extension in columns else None
            for field, extension in zip(fields, self._extensions, strict=True)
        ]
        self._keyed = KEY in (columns or ())
        self._labelled = "labels" in self._index
        self.decodes = "image" in self._fields
        # Every sample has a picture and a label, and nothing else.
        kept = np.isin(self._index["members"][:, 0], [at for at, field in enumerate(self._fields) if field]).sum()
        self._plain = set(self._fields) - {None} == {"image", "label"} and kept == 2 * self._length
        self.fingerprint = hashing.digest("WebDataset", inputs.fingerprint, self._index.meta, self._fields, self._keyed)
        self.version = hashing.digest(self.fingerprint, inputs.version, decode_min_side)

    def __len__(self) -> int:
        return self._length

    def read(self, index: int) -> dict[str, Any]:
        shard, sample = self._shards.holding(index), dict[str, Any](image=None)
        for start, length, together in self._parts(index):
            data = self._shards.read(shard, start, length)
            for number, offset, size in together:
                field, extension = self._fields[number] or "", self._extensions[number]
                value = data[offset - start : offset - start + size]
                if field == "image" and sample["image"] is None:
                    sample["image"] = Encoded(value, min_side=self._min_side)
                    continue
                try:
                    sample[extension if field == "image" else field] = _decode(extension, value)
                except (ValueError, OSError, EOFError, zlib.error) as error:
                    raise DecodeError(f"{self.locate(index)}.{extension} is damaged: {error}") from error
        if sample["image"] is None:
            if self.decodes:
                raise DecodeError(f"{self.locate(index)} has no picture, while other samples have one")
            del sample["image"]
        if self._labelled and "label" in self._fields:
            sample["label"] = self._index["labels"].item(index)
        if self._keyed:
            sample[KEY] = self._key(index)
        return sample

    def index_columns(self, indices: Indices) -> dict[str, Array] | None:
        return {"label": self._index["labels"][indices]} if self._plain and self._labelled and not self._keyed else None

    def prefetch(self, indices: Indices) -> None:
        self._shards.prefetch(
            (self._shards.holding(index), start, length)
            for index in indices.tolist()
            for start, length, _ in self._parts(index)
        )

    def locate(self, index: int) -> str:
        return f"{self._shards.path(self._shards.holding(index))}, member {self._key(index)}"

    def labels(self, column: str = "label") -> Array | None:
        return self._index["labels"] if self._labelled and column in ("label", "cls") else None

    def _key(self, index: int) -> str:
        return self._index.record("keys", index).decode(errors="replace")

    def _parts(self, index: int) -> list[tuple[int, int, list[list[int]]]]:
        """Return the ranges to read, each with the members in it."""
        first, stop = self._index["samples"][index : index + 2].tolist()
        parts: list[tuple[int, int, list[list[int]]]] = []
        for member in self._index["members"][first:stop].tolist():
            number, start, size = member
            if self._fields[number] is None or (self._labelled and self._fields[number] == "label"):
                continue
            if parts and 0 <= start - parts[-1][0] - parts[-1][1] <= _GAP_BYTES:
                begin, _, together = parts.pop()
                parts.append((begin, start + size - begin, [*together, member]))
            else:
                parts.append((start, size, [member]))
        return parts


def _fields(extensions: list[str], image_column: str | None) -> list[str]:
    """Name each extension's field. Plain `jpg` and `png` are both `image`, since shards often mix them."""
    pictures = [name for name in extensions if f".{name}".endswith(IMAGE_SUFFIXES)]
    primary = [image_column] if image_column else [name for name in pictures if "." not in name] or pictures[:1]
    return ["image" if name in primary else "label" if name == "cls" else name for name in extensions]


def _decode(extension: str, data: bytes) -> Any:
    if extension.endswith(".gz"):
        data, extension = gzip.GzipFile(fileobj=io.BytesIO(data)).read(limits.ARRAY_BYTES + 1), extension[:-3]
        if len(data) > limits.ARRAY_BYTES:
            raise ValueError(f"it unpacks to more than the limit of {limits.ARRAY_BYTES} bytes")
    kind = extension.rpartition(".")[2]
    if f".{kind}" in IMAGE_SUFFIXES:
        return Encoded(data).decode()
    if kind in ("cls", "cls2", "class", "index", "id"):
        return int(data)
    if kind in ("txt", "text", "transcript"):
        return data.decode("utf-8-sig")
    if kind in ("json", "jsn"):
        return arrayed(pydantic_core.from_json(data.decode("utf-8-sig")))
    return from_npy(data) if kind == "npy" else data


def _samples(found: Iterable[Member]) -> list[tuple[str, dict[str, Member]]]:
    """Group a shard's members by name up to the first dot, even where they do not follow one another."""
    samples: list[tuple[str, dict[str, Member]]] = []
    latest: dict[str, dict[str, Member]] = {}
    for member in found:
        folder, slash, name = member.name.removeprefix("./").rpartition("/")
        stem, _, extension = name.partition(".")
        if not extension or is_hidden(name) or any(is_hidden(part) and part != ".." for part in folder.split("/")):
            continue
        key, extension = folder + slash + stem, extension.lower()
        if key not in latest or extension in latest[key]:
            latest[key] = {}
            samples.append((key, latest[key]))
        latest[key][extension] = member
    return samples


def _build(storage: Storage, inputs: Listing, writer: IndexWriter) -> None:
    extensions: dict[str, int] = {}
    rows, firsts, labels, keys, copies, ends = array("q"), array("q", [0]), array("q"), [], [], []
    for done, file in enumerate(inputs.files()):
        progress("reading shards", done, len(inputs))
        with open_unpacked(storage, file) as stream:
            copied = not stream.seekable() or not storage.has_ranges(file)
            copies.append(writer.append(COPIES, b"") if copied else IN_PLACE)
            samples = _samples(members(file.path, stream, functools.partial(writer.append, COPIES) if copied else None))
        for key, sample in samples:
            for extension, member in sample.items():
                rows.extend((extensions.setdefault(extension, len(extensions)), member.start, member.size))
            firsts.append(len(rows) // 3)
            keys.append(os.fsencode(key))
            text = (sample["cls"].label or b"").strip() if "cls" in sample else b""
            if text.removeprefix(b"-").isdigit() and len(text) <= 18:
                labels.append(int(text))
        limits.check(f"the number of different extensions up to {file.path}", len(extensions), _EXTENSIONS)
        ends.append(len(keys))
    if not keys:
        raise ConfigError(f"{inputs.files()[0].path} holds no sample")
    Shards.save(writer, inputs, copies, ends)
    table = np.frombuffer(rows, np.int64).reshape(-1, 3)  # Extension, start, size.
    writer.add("members", table)
    writer.add("samples", np.frombuffer(firsts, np.int64))
    writer.add_records("keys", keys)
    if len(labels) == len(keys):
        writer.add("labels", np.frombuffer(labels, np.int64))
    writer.meta.update(extensions=list(extensions), contents=checksum(table, b"\0".join(keys), labels.tobytes()))
