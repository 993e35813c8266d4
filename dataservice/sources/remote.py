"""One process's reads from URLs: concurrent, ahead of need, and through the disk cache."""

import io
import os
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from typing import Any, BinaryIO

from dataservice.config.context import Context, progress
from dataservice.sources.buckets import SCHEMES, Buckets
from dataservice.sources.file import MISSING, File, Span
from dataservice.sources.object_cache import ObjectCache
from dataservice.sources.relay import Relay
from dataservice.sources.web import Web
from dataservice_client.errors import ConfigError

_THREADS = 64
_AHEAD_BYTES = 128 << 20
_AHEAD_CALLS = 8  # What no read has claimed after so many more calls of `prefetch` is dropped.
_LISTED_FROM_FILES = 32
_BLOCK_BYTES = 1 << 20
_BLOCKS_AHEAD = 16


class Remote:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._threads = ThreadPoolExecutor(_THREADS, "fetch")
        self._cache = ObjectCache(context.state_dir)
        self._ahead: dict[Span, tuple[int, Future[bytes]]] = {}
        self._calls = 0

    def stat(self, url: str) -> File:
        return self._backend(url).stat(url)

    def stat_many(self, urls: Sequence[str]) -> dict[str, File]:
        """Describe many objects: by listing a folder that holds enough of them, since a page tells of a thousand."""
        by_folder: dict[str, list[str]] = {}
        for url in urls:
            self._backend(url)
            by_folder.setdefault(url.rpartition("/")[0], []).append(url)

        def describe(group: list[str]) -> list[File]:
            found = {}
            if len(group) > 1:
                wanted = set(group)
                found = {file.path: file for file in self.objects(group[0].rpartition("/")[0]) if file.path in wanted}
            return [found.get(url) or (File(url, MISSING, 0) if found else self.stat(url)) for url in group]

        groups = []
        for folder, group in by_folder.items():
            listed = len(group) >= _LISTED_FROM_FILES and folder.partition("://")[0] in SCHEMES
            groups += [group] if listed else [[url] for url in group]
        files: dict[str, File] = {}
        for described in self._threads.map(describe, groups):
            files.update((file.path, file) for file in described)
            progress("checking objects", len(files), len(urls))
        return files

    def objects(self, url: str) -> Iterator[File]:
        return self._listable(url).objects(url)

    def folders(self, url: str) -> list[str]:
        return self._listable(url).folders(url)

    def has_ranges(self, file: File) -> bool:
        """Whether parts can be read of a file that this process has described."""
        backend = self._backend(file.path)
        return isinstance(backend, Buckets) or file.path not in backend.whole_only

    def prefetch(self, spans: Sequence[Span]) -> None:
        self._calls += 1
        for span in [span for span, (call, _) in self._ahead.items() if call < self._calls - _AHEAD_CALLS]:
            self._ahead.pop(span)[1].cancel()
        room = _AHEAD_BYTES - sum(length for _, _, length in self._ahead)
        for span in spans:
            if span in self._ahead:
                self._ahead[span] = (self._calls, self._ahead[span][1])
            elif span[2] <= room:
                room -= span[2]
                self._backend(span[0].path)  # Made here, so that the threads do not race to make it.
                self._ahead[span] = (self._calls, self._threads.submit(self._load, span))

    def read(self, span: Span) -> bytes:
        if ahead := self._ahead.pop(span, None):
            return ahead[1].result()
        return self._load(span) if span[2] else b""

    def open(self, file: File) -> BinaryIO:
        if self.has_ranges(file):
            return io.BufferedReader(_Blocks(self._backend(file.path), file, self._threads))
        copy = tempfile.TemporaryFile(dir=self._context.state_dir)  # noqa: SIM115
        if file.size:
            self._web.download(file, copy)
        copy.seek(0)
        return copy

    def _load(self, span: Span) -> bytes:
        data = self._cache.get(span)
        if data is None:
            data = self._backend(span[0].path).fetch(*span)
            self._cache.put(span, data)
        return data

    def _backend(self, url: str) -> Buckets | Web:
        scheme = url.partition("://")[0]
        if scheme in ("http", "https"):
            return self._web
        if scheme not in SCHEMES:
            raise ConfigError(f"cannot read {url}: a URL must begin with s3://, gs://, az://, https:// or http://")
        return self._buckets

    def _listable(self, url: str) -> Buckets:
        backend = self._backend(url)
        if isinstance(backend, Web):
            raise ConfigError(f"cannot list {url}: a web server has no listing; name the files, or use {{000..099}}")
        return backend

    @cached_property
    def _buckets(self) -> Buckets:
        return Buckets() if Buckets.first_user in (None, os.getpid()) else Relay()

    @cached_property
    def _web(self) -> Web:
        return Web(self._context)


class _Blocks(io.RawIOBase):
    """An object as a file. The longer it is read in order, the more blocks are fetched ahead."""

    def __init__(self, backend: Buckets | Web, file: File, threads: ThreadPoolExecutor) -> None:
        self._backend, self._file, self._threads = backend, file, threads
        self._position, self._block, self._run = 0, -2, 0
        self._blocks: dict[int, Future[bytes]] = {}

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._file.size)[whence]
        if position < 0:
            raise OSError(f"cannot seek to {position}")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._file.size:
            return 0
        block, offset = divmod(self._position, _BLOCK_BYTES)
        if block != self._block:
            self._run = (
                min(2 * self._run + 1, _BLOCKS_AHEAD) if block in self._blocks or block == self._block + 1 else 0
            )
            self._block = block
            wanted = range(block, min(block + self._run + 1, -(-self._file.size // _BLOCK_BYTES)))
            self._blocks = {number: self._blocks.get(number) or self._fetch(number) for number in wanted}
        piece = memoryview(self._blocks[block].result())[offset : offset + len(buffer)]
        buffer[: len(piece)] = piece
        self._position += len(piece)
        return len(piece)

    def _fetch(self, block: int) -> Future[bytes]:
        start = block * _BLOCK_BYTES
        return self._threads.submit(self._backend.fetch, self._file, start, min(_BLOCK_BYTES, self._file.size - start))
