"""Images named in text files, each with its label."""

import posixpath
import re
from array import array
from collections.abc import Callable
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from dataservice import hashing
from dataservice.config.context import Context
from dataservice.hashing import Indices
from dataservice.sources.base import Source
from dataservice.sources.cell_types import INTEGER
from dataservice.sources.file import MISSING, join
from dataservice.sources.index import Index, IndexWriter, checksum
from dataservice.sources.lines import line_error, read_lines, under
from dataservice.sources.list_lines import split_lines
from dataservice.sources.listed_images import ListedImages, MinSide, folders_of
from dataservice.sources.listing import pack
from dataservice.sources.patterns import Paths, find
from dataservice.sources.storage import Storage
from dataservice_client.errors import AccessDenied, ConfigError
from dataservice_client.wire import Array

LabelType = Literal["auto", "int", "float", "text"]

_ANY_INTEGER = re.compile(r"[-+]?[0-9]{1,18}(\.0*)?")
_ANY_NUMBER = re.compile(r"[-+]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?")
_PADDED = re.compile(r"0[0-9]+")


class ListFile(Source):
    """Images listed one a line, as `path<TAB>label`. Gives `image`, and `label` unless the lines have none.

    `path` is one list file or several. The paths in a file start at `root`, or else at that file's folder. A space,
    comma or semicolon may stand for the tab, and title and header lines are passed over; `skip_lines` passes over a
    fixed number. `label_type` is `int`, `float` or `text`; `auto` gives integers if all labels are plain integers,
    and otherwise text. `classes` turns text labels into their positions in that list. `decode_min_side` is as in
    ImageFolder. A listed image that does not exist is a bad sample.
    """

    decodes = True

    def __init__(
        self,
        path: Paths,
        root: str | None = None,
        label_type: LabelType = "auto",
        classes: list[str] | None = None,
        skip_lines: Annotated[int, Field(ge=0)] = 0,
        decode_min_side: MinSide = None,
        *,
        context: Context,
    ) -> None:
        storage = Storage(context)
        inputs = find(storage, path, (".txt", ".lst", ".tsv", ".csv"))
        base = context.resolve(root) if root else inputs.root
        self._lists = [file.path for file in inputs.files()]

        def exists(name: str) -> bool:
            try:
                return storage.stat(join(base, name)).size != MISSING
            except AccessDenied:
                return True

        def build(writer: IndexWriter) -> None:
            names, labels, lines, ends = [], [], array("q"), []
            for file, folder in zip(inputs.files(), folders_of(inputs, root), strict=True):
                text = (line for line in read_lines(storage, file) if line[0] > skip_lines)
                rows = split_lines(file.path, text, lambda name, at=folder: exists(posixpath.join(at, name)))  # type: ignore[misc]
                for number, name, label in rows:
                    names.append(under(folder, name))
                    labels.append(label)
                    lines.append(number)
                ends.append(len(names))
            if not names:
                raise ConfigError(f"{self._lists[0]} lists no image")

            def error(row: int, cause: str) -> ConfigError:
                return line_error(self._lists[np.searchsorted(ends, row, "right")], lines[row], cause)

            writer.add("names", pack(names))
            writer.add("lines", np.array(lines, np.uint32))
            writer.add("ends", np.array(ends))
            _save_labels(writer, labels, label_type, classes, error)

        family = ["ListFile", inputs.root, path, root and base, label_type, classes, skip_lines]
        self._index = Index.ensure(context, family, inputs.version, build)
        self._images = ListedImages(storage, family, base, self._index["names"].tobytes(), min_side=decode_min_side)
        self._length, self._kind = len(self._index["lines"]), self._index.meta["kind"]
        self.classes = classes
        self.fingerprint = hashing.digest("ListFile", self._images.fingerprint, self._index.meta)
        self.version = hashing.digest(self.fingerprint, self._images.version, classes)

    def __len__(self) -> int:
        return self._length

    def read(self, index: int) -> dict[str, Any]:
        sample: dict[str, Any] = {"image": self._images.read(index)}
        if self._kind == "number":
            sample["label"] = self._index["labels"].item(index)
        elif self._kind == "text":
            sample["label"] = self._index.record("labels", index).decode()
        return sample

    def index_columns(self, indices: Indices) -> dict[str, Array] | None:
        if self._kind == "text":
            return None
        return {"label": self._index["labels"][indices]} if self._kind else {}

    def prefetch(self, indices: Indices) -> None:
        self._images.prefetch(indices)

    def locate(self, index: int) -> str:
        listed_in = self._lists[np.searchsorted(self._index["ends"], index, "right")]
        return f"{self._images.path(index)} ({listed_in}, line {self._index['lines'][index]})"

    def labels(self, column: str = "label") -> Array | None:
        if column != "label" or not self._kind:
            return None
        if self._kind == "number":
            return self._index["labels"]
        return np.array([self._index.record("labels", row).decode() for row in range(len(self))], object)


def _save_labels(
    writer: IndexWriter,
    given: list[str | None],
    label_type: LabelType,
    classes: list[str] | None,
    error: Callable[[int, str], ConfigError],
) -> None:
    labels = [label for label in given if label is not None]
    if not labels:
        writer.meta["kind"] = None
        return
    if len(labels) < len(given):
        raise error(given.index(None), "it has no label, while other lines have one")
    distinct = dict.fromkeys(labels)
    numbers: dict[str, float]
    if classes is not None:
        numbers, wanted = {name: number for number, name in enumerate(classes)}, "one of the classes"
    elif label_type == "float":
        numbers, wanted = {text: float(text) for text in distinct if _ANY_NUMBER.fullmatch(text)}, "a number"
    elif label_type == "int":
        numbers = {text: int(text.partition(".")[0]) for text in distinct if _ANY_INTEGER.fullmatch(text)}
        wanted = "an integer"
    elif label_type == "auto" and _are_numbers(labels):
        numbers = {text: int(text) for text in distinct if INTEGER.fullmatch(text)}
        wanted = "a plain integer, though most labels are numbers; correct it, or set label_type to int, float or text"
    else:
        writer.add_records("labels", map(str.encode, labels))
        writer.meta.update(kind="text", labels=checksum("\n".join(labels).encode()))
        return
    if (odd := next((text for text in distinct if text not in numbers), None)) is not None:
        raise error(labels.index(odd), f"the label {odd[:200]!r} is not {wanted}")
    values = np.array([numbers[text] for text in labels], np.float64 if label_type == "float" else np.int64)
    writer.add("labels", values)
    writer.meta.update(kind="number", labels=checksum(values))


def _are_numbers(labels: list[str]) -> bool:
    """Whether the labels are meant as numbers, so that one that is not is a slip. A leading zero says they are not."""
    distinct = set(labels)
    numeric = set(filter(_ANY_NUMBER.fullmatch, distinct))
    return not any(map(_PADDED.fullmatch, distinct)) and sum(map(numeric.__contains__, labels)) >= 0.8 * len(labels)
