"""Brings rows as far as the end of the cached prefix: from the cache where it can, else from the source."""

import contextlib
import functools
import importlib.metadata
import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dataservice.engine import operations
from dataservice.engine.budget import usable_cpus
from dataservice.engine.cache import ABSENT, MISS, SOUND, Section
from dataservice.engine.cache_file import CacheFile
from dataservice.engine.operations import Operation
from dataservice.engine.rows import Rows
from dataservice.engine.stages import SampleStage, compile_stages, run_stages
from dataservice.engine.users_reading import UsersReading
from dataservice.hashing import Indices, digest
from dataservice.imaging import Encoded, Window
from dataservice.sources.base import Source
from dataservice.sources.user import UserSource
from dataservice.transforms.fused import Geometric
from dataservice_client.finish import image_key
from dataservice_client.wire import Array


@functools.cache
def library_build() -> str:
    """Identifies the code that decides pixels. Replicas must agree on it, and cached samples are keyed by it."""
    import cv2
    import PIL
    import simplejpeg

    ours = importlib.metadata.version("dataservice")
    return (
        f"dataservice {ours}, Pillow {PIL.__version__}, OpenCV {cv2.__version__}, simplejpeg {simplejpeg.__version__}"
    )


class Loading:
    def __init__(self, source: Source, prefix: Sequence[Operation] | None, cache: CacheFile, counts: Counter[str]):
        self.source = source
        self._counts: Any = counts
        self._prefix = compile_stages(prefix or [])
        self._section: Section | None = None
        self._bare = False
        self._users = UsersReading(source)
        if prefix is not None and len(source):
            # Where the index holds every other field, the image is cached alone, and whole batches need no Python.
            only_geometry = all(isinstance(each.transform, Geometric) for each in prefix)
            self._bare = only_geometry and source.index_columns(np.zeros(1, np.int64)) is not None
            name = digest(source.version, operations.identity(prefix), self._bare, library_build())
            self._section = Section(cache, name, len(source), usable_cpus())
        self.needs_decoding = not self._prefix and not isinstance(source, UserSource)
        self.fills = bool(self._section and cache.stores and not self._prefix and not source.runs_user_code)
        """Whether decoded samples go straight into the cache, where one worker can leave them for another."""
        self.careful = False
        """Read samples one by one, so that one that kills the worker can be named."""
        self.midway: Callable[[], None] | None = None
        """Called once while misses are read, for the worker to look at its next task."""

    def held(self) -> contextlib.AbstractContextManager[None]:
        return self._section.held() if self._section else contextlib.nullcontext()

    def prefetch(self, indices: Indices) -> None:
        if self._section:
            entries = self._section.entries(indices)
            self._section.prefetch(entries)
            indices = indices[entries <= SOUND]
        if len(indices):
            self.source.prefetch(indices)

    def columns(self, indices: Indices) -> tuple[dict[str, Any], tuple[Array, Indices, Indices] | None] | None:
        """Return these samples collated, if array operations can do it, and the buffer, starts and shapes of images."""
        if self._section is None:
            began = time.perf_counter()
            columns = self.source.read_columns(indices)
            self._counts["read"] += time.perf_counter() - began
            if columns is None:
                return None
            image = columns.get("image")
            if image is None or image.dtype != np.uint8 or image.ndim not in (3, 4):
                return columns, None
            shapes = np.tile((*image.shape[1:], 0)[:3], (len(image), 1))
            return columns, (image.reshape(-1), np.arange(len(image)) * image[0].size, shapes)
        images = self._section.images(self._section.entries(indices)) if self._bare else None
        if images is None or (images[1][:, 2] != images[1][0, 2]).any():
            return None
        return {"image": None, **(self.source.index_columns(indices) or {})}, (self._section.buffer, *images)

    def count_hits(self, count: int) -> None:
        if self._section:
            self._counts["hits"] += count

    def load(self, rows: Rows) -> Rows:
        self.prefetch(rows.indices)
        section = self._section
        if section is None:
            return self._read(rows)
        began = time.perf_counter()
        indices = rows.indices.tolist()
        entries = section.entries(rows.indices).tolist()
        rows.samples = list(map(section.get, indices, entries))
        if self._bare:
            columns = self.source.index_columns(rows.indices) or {}
            fields = {name: column.tolist() if column.ndim == 1 else column for name, column in columns.items()}
            for row, image in enumerate(rows.samples):
                if type(image) is np.ndarray:
                    rows.samples[row] = {"image": image, **{name: field[row] for name, field in fields.items()}}
        missed = np.array([sample is MISS for sample in rows.samples])
        self._counts.update(hits=int((~missed).sum()), misses=int(missed.sum()))
        self._counts["read"] += time.perf_counter() - began
        if not missed.any():
            self._look_ahead()
            return rows
        misses = run_stages(self._prefix, self._read(rows.select(missed)), self.decode)
        if self._prefix:
            misses = SampleStage([]).run(misses, self.decode)
        for index, sample in zip(misses.indices.tolist(), misses.samples, strict=True):
            if _encoded(sample) is None:  # The others are kept as they are decoded.
                section.put(index, sample, bare=self._bare)
        return misses if missed.all() else rows.select(~missed).joined(misses)

    def fill(self, rows: Rows) -> None:
        """Decode rows into the cache, for the worker that is making their batch to find there."""
        if self._section and self._section.admits():
            missing = rows.select(self._section.entries(rows.indices) <= SOUND)
            self.prefetch(missing.indices)
            missing.map(lambda row, index, _: self.decode(index, self.source.read(index), None) and None)

    def _look_ahead(self) -> None:
        if self.midway:
            self.midway()

    def _read(self, rows: Rows) -> Rows:
        source, began = self.source, time.perf_counter()
        if source.runs_user_code:
            rows = self._users.read(rows, careful=self.careful)
        else:
            rows = rows.map(lambda row, index, _: source.read(index))
            self._look_ahead()
        self._counts["read"] += time.perf_counter() - began
        return rows

    def decode(self, index: int, sample: Any, window: Window | None) -> Any:
        """Decode a sample's image if it is still encoded, and offer the sample to the cache."""
        image = _encoded(sample)
        if image is None:
            return sample
        began, section = time.perf_counter(), self._section
        entry = section.entry(index) if section else ABSENT
        keeps = section if not self._prefix else None
        if keeps and (found := keeps.get(index, entry)) is not MISS:  # Another worker has just decoded it.
            return {**sample, "image": found} if type(found) is np.ndarray else found
        # Only a file that has decoded whole is decoded in part, so damage is found whatever the crop and the cache.
        whole = window is None or entry != SOUND or bool(keeps and keeps.admits())
        sample = {**sample, image_key(sample): image.decode(None if whole else window)}
        if keeps and whole:
            keeps.put(index, sample, bare=self._bare)
        self._counts["decode"] += time.perf_counter() - began
        return sample


def _encoded(sample: Any) -> Encoded | None:
    image = sample.get("image", sample.get("img")) if type(sample) is dict else None
    return image if isinstance(image, Encoded) else None
