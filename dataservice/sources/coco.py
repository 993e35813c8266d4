"""COCO's detection annotations."""

import codecs
from typing import Annotated, Any, Literal, NotRequired

import numpy as np
from pydantic import Field, TypeAdapter, ValidationError
from typing_extensions import TypedDict

from dataservice import hashing, limits
from dataservice.config.context import Context
from dataservice.hashing import Indices
from dataservice.sources.base import Source
from dataservice.sources.file import File
from dataservice.sources.index import Index, IndexWriter, checksum
from dataservice.sources.lines import listed_path
from dataservice.sources.listed_images import ListedImages
from dataservice.sources.listing import pack
from dataservice.sources.storage import Storage
from dataservice_client.errors import ConfigError
from dataservice_client.wire import Array

_Id = Annotated[int, Field(ge=-(1 << 63), lt=1 << 63)]
_Number = Annotated[float, Field(ge=-1e30, le=1e30)]
_PER_OBJECT = ("boxes", "labels", "area", "iscrowd")
_JSON_BYTES = 8 << 30


class _Image(TypedDict):
    id: _Id
    file_name: Annotated[str, Field(pattern=r"^[^\x00]+$")]


class _Annotation(TypedDict):
    image_id: _Id
    category_id: _Id
    bbox: tuple[_Number, _Number, _Number, _Number]
    area: NotRequired[_Number]
    iscrowd: NotRequired[Annotated[int, Field(ge=0, le=1)]]


class _Category(TypedDict):
    id: _Id
    name: str


class _Instances(TypedDict):
    images: list[_Image]
    annotations: NotRequired[list[_Annotation]]
    categories: list[_Category]


class Coco(Source):
    """Object detection in COCO's format: the JSON file `annotations`, and the images under `root`, in order of id.

    Gives `image`, `image_id`, and for the image's N objects `boxes` (N×4 float32: left, top, right, bottom, which
    follow geometric transforms), `labels`, `area` and `iscrowd`. N varies, so batch with the collate_fn PadCollate.
    With `labels: category_id` a label is the file's id; with `contiguous` it is the category's position in order of
    id. `crowds: false` leaves out crowd regions. EXIF orientation is not applied, since boxes refer to stored pixels.
    """

    decodes = True

    def __init__(
        self,
        annotations: str,
        root: str,
        labels: Literal["category_id", "contiguous"] = "category_id",
        crowds: bool = True,
        *,
        context: Context,
    ) -> None:
        storage = Storage(context)
        file = storage.file(annotations)

        def build(writer: IndexWriter) -> None:
            _save(writer, file, _load(storage, file), contiguous=labels == "contiguous", crowds=crowds)

        family = ["Coco", file.path, labels, crowds]
        self._index = Index.ensure(context, family, hashing.digest(file), build)
        names = self._index["names"].tobytes()
        self._images = ListedImages(storage, family, context.resolve(root), names, min_side=None, orient=False)
        self._length = len(self._index["ids"])
        self.classes = self._index.meta["classes"]
        self.fingerprint = hashing.digest("Coco", self._images.fingerprint, self._index.meta)
        self.version = hashing.digest(self.fingerprint, self._images.version)

    def __len__(self) -> int:
        return self._length

    def read(self, index: int) -> dict[str, Any]:
        first, stop = self._index["objects"][index : index + 2].tolist()
        objects = {name: self._index[name][first:stop].copy() for name in _PER_OBJECT}
        return {"image": self._images.read(index), "image_id": self._index["ids"].item(index), **objects}

    def prefetch(self, indices: Indices) -> None:
        self._images.prefetch(indices)

    def locate(self, index: int) -> str:
        return self._images.path(index)


def _load(storage: Storage, file: File) -> _Instances:
    limits.check(f"the size of {file.path} in bytes", file.size, _JSON_BYTES)
    with storage.open(file) as stream:
        text = stream.read().removeprefix(codecs.BOM_UTF8)
    try:
        return TypeAdapter(_Instances).validate_json(text)
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        where = ".".join(map(str, first["loc"])) or "the file"
        raise ConfigError(
            f"{file.path} is not a COCO detection file: {where}: {first['msg']}", file=file.path
        ) from None


def _save(writer: IndexWriter, file: File, instances: _Instances, *, contiguous: bool, crowds: bool) -> None:
    images = sorted(instances["images"], key=lambda image: image["id"])
    rows = {image["id"]: row for row, image in enumerate(images)}
    if len(rows) < len(images):
        twice = next(image["id"] for row, image in enumerate(images) if rows[image["id"]] != row)
        raise ConfigError(f"{file.path}: two images have the id {twice}")
    if not images:
        raise ConfigError(f"{file.path} lists no image")
    names = dict(sorted((category["id"], category["name"]) for category in instances["categories"]))
    labels = {category: at if contiguous else category for at, category in enumerate(names)}
    for at, one in enumerate(instances.get("annotations", [])):
        for field, known, value in (("image_id", rows, one["image_id"]), ("category_id", labels, one["category_id"])):
            if value not in known:
                raise ConfigError(f"{file.path}: annotation {at} has the {field} {value}, which the file does not list")
    kept = [one for one in instances.get("annotations", []) if crowds or not one.get("iscrowd")]
    kept.sort(key=lambda one: rows[one["image_id"]])
    boxes = np.array([one["bbox"] for one in kept], np.float64).reshape(-1, 4)
    areas = np.array([one.get("area", one["bbox"][2] * one["bbox"][3]) for one in kept])
    boxes[:, 2:] += boxes[:, :2]
    arrays: dict[str, Array] = {
        "ids": np.array(list(rows), np.int64),
        "objects": np.searchsorted([rows[one["image_id"]] for one in kept], np.arange(len(images) + 1)),
        "boxes": boxes.astype(np.float32),
        "labels": np.array([labels[one["category_id"]] for one in kept], np.int64),
        "area": areas.clip(-1e38, 1e38).astype(np.float32),
        "iscrowd": np.array([one.get("iscrowd", 0) for one in kept], np.int64),
    }
    for name, array in arrays.items():
        writer.add(name, array)
    writer.add("names", pack([listed_path(image["file_name"]) for image in images]))
    by_label = {labels[category]: name for category, name in names.items()}
    # `classes[label]` is the label's name, so ids that the file does not use get an empty one.
    dense = bool(by_label) and min(by_label) >= 0 and max(by_label) < 100_000
    classes = [by_label.get(label, "") for label in range(max(by_label) + 1)] if dense else None
    writer.meta.update(classes=classes, contents=checksum(*arrays.values()))
