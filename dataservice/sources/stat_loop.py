"""Finds the sizes and times of very many local files, which is most of the cost of a restart."""

import os
import stat
import sys
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self

import numpy as np

from dataservice.config.context import progress
from dataservice.sources.file import MISSING
from dataservice.sources.storage import ABSENT
from dataservice_client.errors import ConfigError
from dataservice_client.wire import Array

LINK = -2
"""The size given for a symbolic link that was not followed."""

_PIECE_BYTES = 1 << 18
_THREADS = 8  # More than the cores, for network file systems.
_COMPILED_FROM_FILES = 50_000


class StatLoop:
    """Takes names while the caller goes on listing. Once there are many, compiled threads do the work."""

    def __init__(self, *, follow: bool) -> None:
        self._follow = follow
        self._pieces: list[Future[Array] | Array] = [np.empty((0, 3), np.int64)]
        self._count = 0
        self._threads = ThreadPoolExecutor(_THREADS)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._threads.shutdown(cancel_futures=True)

    def add(self, folder: str, names: bytes) -> None:
        """Queue NUL-ended names, relative to `folder` or absolute."""
        self._count += names.count(0)
        start = 0
        while start < len(names):
            stop = names.find(0, start + _PIECE_BYTES) + 1 or len(names)
            if self._count >= _COMPILED_FROM_FILES and sys.platform == "linux" and os.path.isdir(folder):
                self._pieces.append(self._threads.submit(self._compiled, folder, names[start:stop]))
            else:
                self._pieces.append(self._plain(folder, names[start:stop].split(b"\0")[:-1]))
            start = stop

    def results(self) -> Array:
        """Return the size, mtime and ctime of every name, in order."""
        arrays, done = [], 0
        for piece in self._pieces:
            arrays.append(piece.result() if isinstance(piece, Future) else piece)
            done += len(arrays[-1])
            progress("checking files", done, self._count)
        return np.concatenate(arrays)

    def _plain(self, folder: str, names: list[bytes]) -> Array:
        prefix = os.fsencode(folder) + b"/"
        return np.array([self._one(name if name[:1] == b"/" else prefix + name) for name in names], np.int64)

    def _one(self, path: bytes) -> tuple[int, int, int]:
        try:
            status = os.stat(path, follow_symlinks=self._follow)
        except OSError as error:
            if error.errno not in ABSENT:
                raise ConfigError(f"cannot read {os.fsdecode(path)}: {error.strerror}") from error
            return MISSING, 0, 0
        if stat.S_ISREG(status.st_mode):
            return status.st_size, status.st_mtime_ns, status.st_ctime_ns
        return LINK if stat.S_ISLNK(status.st_mode) else MISSING, 0, 0

    def _compiled(self, folder: str, names: bytes) -> Array:
        from dataservice.sources.statx import stat_regular_files

        stats = stat_regular_files(folder, names, follow=self._follow)
        others = np.flatnonzero(stats[:, 0] < 0).tolist()
        if others:
            split = names.split(b"\0")
            stats[others] = self._plain(folder, [split[row] for row in others])
        return stats
