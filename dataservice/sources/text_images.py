"""What the datasets of images with text share: DBNet's sample, and the pipeline that its configs put in the dataset."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import PurePosixPath
from typing import Annotated, Any, Literal

from pydantic import Field

from dataservice import limits
from dataservice.config import registry
from dataservice.config.context import Bound, Context
from dataservice.config.specs import Component
from dataservice.hashing import Indices
from dataservice.imaging import Encoded
from dataservice.sources.base import Source
from dataservice.sources.file import File
from dataservice.sources.listed_images import IMAGE_SUFFIXES
from dataservice.sources.listing import FileTable
from dataservice.sources.patterns import find
from dataservice.sources.storage import Storage
from dataservice_client.errors import ConfigError

Steps = Annotated[list[Component], Field(max_length=limits.TRANSFORMS)] | None
ImageMode = Literal["RGB", "BGR", "BRG", "GRAY"]
Paths = str | Annotated[list[str | None], Field(max_length=4096)]

FARTHEST = 1_000_000
DONT_CARE = ("*", "###")

_AFTER_IMAGE = re.compile(rf"({'|'.join(map(re.escape, IMAGE_SUFFIXES))})(?: *[,;\t]| )", re.IGNORECASE)


def split_line(line: str, delimiter: str = "\t") -> list[str]:
    """Split at `delimiter` or, in a line that has none, at the space, comma or semicolon after the image's name."""
    if delimiter in line.rstrip() or not (found := _AFTER_IMAGE.search(line)):
        return line.split(delimiter)
    return [line[: found.end(1)], line[found.end() :]]


def list_files(storage: Storage, name: str, paths: Paths) -> list[File]:
    given = [path for path in ([paths] if isinstance(paths, str) else paths) if path]
    if not given:
        raise ConfigError(f"{name} names no file")
    return find(storage, given, (".txt",)).files()


class TextImages(Source):
    decodes = True
    _files: FileTable
    _has_regions = True

    def __init__(
        self,
        pre_processes: Steps,
        transforms: Steps,
        img_mode: ImageMode,
        filter_keys: list[str] | None,
        ignore_tags: Sequence[str] | None,
        context: Context,
    ) -> None:
        self._pre_processes, self._transforms, self._filter_keys = pre_processes or [], transforms or [], filter_keys
        self._mode, self._dont_care = img_mode, list(DONT_CARE if ignore_tags is None else ignore_tags)
        self._context = replace(context, datasets={})

    def __len__(self) -> int:
        return len(self._files)

    def prefetch(self, indices: Indices) -> None:
        self._files.prefetch(indices)

    def locate(self, index: int) -> str:
        return self._files[index].path

    def _sample(self, index: int, regions: list[Any] | None) -> dict[str, Any]:
        path, image = self.locate(index), Encoded(self._files.read(index), orient=False)
        sample: dict[str, Any] = {"img": image, "img_path": path, "img_name": PurePosixPath(path).stem}
        if regions is not None:
            polygons, texts = regions
            ignored = [text in self._dont_care or not _area(one) for one, text in zip(polygons, texts, strict=True)]
            sample |= {"text_polys": polygons, "texts": texts, "ignore_tags": ignored, "shape": [*image.size()]}
        if self._mode != "RGB":
            import cv2

            sample["img"] = cv2.cvtColor(
                image.decode(), cv2.COLOR_RGB2GRAY if self._mode == "GRAY" else cv2.COLOR_RGB2BGR
            )
        return sample

    def defaults(self) -> dict[str, Any]:
        steps = [Bound(step, self._context) for step in self._pre_processes]
        if not all(registry.builtin_name("transform", step.type) for step in self._pre_processes):
            steps = [self._polygons_as(array=True), *steps, self._polygons_as(array=False)]
        if self._filter_keys:
            # Before the image's own transforms, which the client can finish only if they come last.
            steps.append(Bound(Component(type="DropFields", args={"names": self._filter_keys}), self._context))
        offered: dict[str, Any] = {"transforms": steps + [Bound(step, self._context) for step in self._transforms]}
        if self._has_regions and {"shape", "text_polys", "texts", "ignore_tags"} - {*(self._filter_keys or ())}:
            # Default collation would transpose these lists.
            offered["collate_fn"] = registry.create(
                "collate_fn", Bound(Component(type="ICDARCollectFN"), self._context)
            )
        return offered

    def _polygons_as(self, *, array: bool) -> Bound:
        step = Component(type="dataservice.transforms.ocr.regions:PolygonsAs", args={"array": array})
        return Bound(step, replace(self._context, trusted=True))


def _area(polygon: Sequence[Sequence[float]]) -> float:
    return abs(sum(a[0] * b[1] - a[1] * b[0] for a, b in zip(polygon, [*polygon[1:], polygon[0]], strict=True))) / 2
