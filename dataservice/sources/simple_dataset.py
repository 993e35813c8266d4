"""PaddleOCR's label files, for detection, recognition and classification."""

import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field, TypeAdapter, ValidationError
from typing_extensions import TypedDict

from dataservice import hashing
from dataservice.config.context import Context
from dataservice.config.specs import explain, unknown
from dataservice.sources.file import File, join
from dataservice.sources.index import Index, IndexWriter, checksum
from dataservice.sources.lines import line_error, listed_path, read_lines
from dataservice.sources.listing import FileTable, Listing, pack
from dataservice.sources.storage import Storage
from dataservice.sources.text_images import FARTHEST, ImageMode, Paths, Steps, TextImages, list_files, split_line
from dataservice_client.errors import ConfigError
from dataservice_client.wire import Array

Ratio = Annotated[float, Field(ge=0, le=1)]
_Coordinate = Annotated[float, Field(ge=-FARTHEST, le=FARTHEST)]
_READING = 1  # Raise it when a file would be read differently.


class _Region(TypedDict):
    transcription: str
    points: Annotated[list[tuple[_Coordinate, _Coordinate]], Field(min_length=3, max_length=4096)]


_REGIONS = TypeAdapter(Annotated[list[_Region], Field(max_length=1 << 14)])


class SimpleDataSet(TextImages):
    """PaddleOCR's `image<TAB>label` lines. Gives `img`, `img_path`, `img_name` and `label`, as text.

    `label_file_list` is one file or several, whose images are relative to `data_dir`. `ratio_list`, one number or one
    for each file, keeps that share of the lines, chosen by `seed`. Labels that are JSON lists of `transcription` and
    `points` also give `text_polys`, `texts`, `ignore_tags` and `shape`; `task` says so, or "rec" denies it, where the
    first label would mislead. With `label_list`, `label` is the text's position in it. `pre_processes`, `filter_keys`,
    `transforms`, `ignore_tags` and `img_mode` are as in ICDAR2015Dataset.
    """

    def __init__(
        self,
        label_file_list: Paths,
        data_dir: str = ".",
        ratio_list: Ratio | list[Ratio] = 1.0,
        delimiter: Annotated[str, Field(min_length=1)] = "\t",
        seed: int = 0,
        task: Literal["det", "rec"] | None = None,
        label_list: list[str] | None = None,
        img_mode: ImageMode = "RGB",
        pre_processes: Steps = None,
        filter_keys: list[str] | None = None,
        ignore_tags: list[str] | None = None,
        transforms: Steps = None,
        *,
        context: Context,
    ) -> None:
        super().__init__(pre_processes, transforms, img_mode, filter_keys, ignore_tags, context)
        storage, root = Storage(context), context.resolve(data_dir)
        files = list_files(storage, "label_file_list", label_file_list)
        ratios = ratio_list if isinstance(ratio_list, list) else [ratio_list] * len(files)
        if len(ratios) != len(files):
            raise ConfigError(f"ratio_list has {len(ratios)} numbers for {len(files)} label files")
        self.classes = label_list

        def build(writer: IndexWriter) -> None:
            rows = []
            for place, (file, ratio) in enumerate(zip(files, ratios, strict=True)):
                found = list(_rows(storage, file, delimiter))
                keys = hashing.derive(hashing.key("SimpleDataSet", seed, place), np.arange(len(found)))
                rows += [found[row] for row in np.sort(keys.argsort()[: round(len(found) * ratio)]).tolist()]
            _save(writer, rows, task, label_list)

        options = [ratios, delimiter, seed, task, label_list]
        family = ["SimpleDataSet", [file.path for file in files], options]
        read = hashing.digest(_READING, files, options)
        self._labels = Index.ensure(context, family, read, build)
        self._has_regions = self._labels.meta["detection"]
        images = Listing.of(storage, root, self._labels["names"].tobytes())
        if len(images.missing) == len(images):
            raise ConfigError(f"no listed image exists, such as {join(root, images.name(0))}; check data_dir")
        self._files = FileTable(storage, Index.ensure(context, [family, root], images.version, images.save), images)
        self.fingerprint = hashing.digest("SimpleDataSet", images.fingerprint, self._labels.meta["labels"], label_list)
        self.version = hashing.digest(self.fingerprint, images.version, self._has_regions, img_mode, self._dont_care)

    def read(self, index: int) -> dict[str, Any]:
        label = self._labels.record("labels", index).decode()
        regions = None
        if self._has_regions:
            found = _REGIONS.validate_json(label)
            regions = [[[*map(list, one["points"])] for one in found], [one["transcription"] for one in found]]
        return {**self._sample(index, regions), "label": self._labels["classes"].item(index) if self.classes else label}

    def labels(self, column: str = "label") -> Array | None:
        return self._labels["classes"] if column == "label" and self.classes else None


def _rows(storage: Storage, file: File, delimiter: str) -> Iterator[tuple[str, int, str, str]]:
    """Yield the file, line, image and label of each sample."""
    for number, line in read_lines(storage, file):
        name, *rest = split_line(line, delimiter)
        if not rest or "." not in name:
            raise line_error(file.path, number, f"expected an image, {delimiter!r} and a label, not {line[:80]!r}")
        if name.startswith('["'):
            raise line_error(file.path, number, "a choice of images is not supported; give each image its own line")
        # A tab is never part of a label, but a comma or a space may be.
        label = rest[0] if delimiter == "\t" else delimiter.join(rest)
        if not label.strip() and any(map(str.strip, rest)):
            raise line_error(file.path, number, "the label is empty, but more follows; put one tab before the label")
        yield file.path, number, listed_path(name), label.strip()


def _save(
    writer: IndexWriter, rows: list[tuple[str, int, str, str]], task: str | None, classes: list[str] | None
) -> None:
    if not rows:
        raise ConfigError("the label files, after ratio_list, hold no sample")
    detection = task == "det" or (task is None and bool(re.match(r'"?\[\s*[{\]]', rows[0][3])))
    numbers = {name: number for number, name in enumerate(classes or ())}
    for path, number, _, label in rows if detection or classes else ():
        if classes and label not in numbers:
            raise line_error(path, number, unknown("label", label, classes))
        try:
            if detection:
                _REGIONS.validate_json(label)
        except ValidationError as error:
            raise line_error(path, number, explain(error.errors(), "label")) from None
    labels = [row[3].encode() for row in rows]
    writer.add("names", pack([row[2] for row in rows]))
    writer.add_records("labels", labels)
    if classes:
        writer.add("classes", np.array([numbers[row[3]] for row in rows], np.int64))
    writer.meta |= {"detection": detection, "labels": checksum(b"\n".join(labels))}
