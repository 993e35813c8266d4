"""Reads local files and objects, only where the context allows, and only as they were when indexed."""

import contextlib
import errno
import os
import stat
import sys
import time
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, BinaryIO

from dataservice.config.context import Context, is_url
from dataservice.sources.file import MISSING, File, Span
from dataservice.sources.read_ahead import ReadAhead
from dataservice_client.errors import ConfigError, DecodeError, StorageError

if TYPE_CHECKING:
    from dataservice.sources.remote import Remote

ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG)
_LARGEST_READ = 1 << 30  # Linux cuts a read short at 2 GiB.


class Storage:
    """A source's one way to its files. It pickles small, so a source keeps it and uses it in the workers."""

    def __init__(self, context: Context) -> None:
        self.context = Context(context.state_dir, context.base, context.trusted, context.roots, context.private)
        self._allowed: set[str] = set()
        self._read_ahead = ReadAhead()
        self._remote: tuple[int, Remote] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Storage, (self.context,)

    @property
    def remote(self) -> "Remote":
        """This process's connections and threads: a fork inherits neither in working order."""
        if self._remote is None or self._remote[0] != os.getpid():
            from dataservice.sources.remote import Remote

            self._remote = (os.getpid(), Remote(self.context))
        return self._remote[1]

    def allow(self, path: str) -> None:
        """Raise AccessDenied unless a request may read whatever `path` leads to, through any `..` and links."""
        if not self.context.trusted:
            self.context.resolve(path if is_url(path) else os.path.realpath(path))

    def stat(self, path: str) -> File:
        """Describe an absolute path or a URL. Its size is `MISSING` unless it is a regular file."""
        self.allow(path)
        if is_url(path):
            return self.remote.stat(path)
        try:
            status = os.stat(path)
        except OSError as error:
            if error.errno not in ABSENT:
                raise ConfigError(f"cannot read {path}: {error.strerror}") from error
            return File(path, MISSING, 0)
        if not stat.S_ISREG(status.st_mode):
            return File(path, MISSING, 0)
        return File(path, status.st_size, status.st_mtime_ns, status.st_ctime_ns)

    def file(self, path: str, base: str | None = None) -> File:
        """Describe the file that an argument names, which must exist. It is relative to `base` or the config."""
        file = self.stat(self.context.resolve(path, base))
        if file.size == MISSING:
            raise ConfigError(f"{file.path} does not exist or is not a regular file")
        return file

    def read(self, file: File, start: int = 0, length: int | None = None) -> bytes:
        """Return a file's bytes, or `length` of them. Raises DatasetChanged if it is no longer that file."""
        if file.size == MISSING:
            if self.stat(file.path).size != MISSING:
                raise file.changed()
            raise DecodeError(f"{file.path} does not exist or is not a regular file", file=file.path)
        length = file.size - start if length is None else length
        if length > _LARGEST_READ:
            raise DecodeError(f"{file.path}: {length} bytes are too many for one sample; the limit is {_LARGEST_READ}")
        if is_url(file.path):
            self.allow(file.path)
            return self.remote.read((file, start, length))
        began = time.perf_counter()
        descriptor = self.descriptor(file)
        try:
            data = os.pread(descriptor, length, start)
            self._read_ahead.note(time.perf_counter() - began, length)
        except OSError as error:
            self.check(file, descriptor)
            raise StorageError(f"cannot read {file.path}: {error.strerror}", file=file.path) from error
        else:
            # Afterwards, so that a write during the read shows too.
            self.check(file, descriptor)
        finally:
            os.close(descriptor)
        if len(data) != length:
            raise file.changed()
        return data

    @property
    def is_cold(self) -> bool:
        """Whether local reads have lately waited for the disk, so that `prefetch` is worth calling for them."""
        return self._read_ahead.credit > 0

    def prefetch(self, spans: Iterable[Span]) -> None:
        """Start to fetch spans that `read` will be asked for in the same terms."""
        remote, local = list[Span](), list[Span]()
        for span in spans:
            if 0 < span[2] <= _LARGEST_READ:
                (remote if is_url(span[0].path) else local).append(span)
        for file, _, _ in remote:
            self.allow(file.path)
        if remote:
            self.remote.prefetch(remote)
        if local and self.is_cold:
            self._read_ahead.announce(local, self.descriptor)

    @contextlib.contextmanager
    def open(self, file: File) -> Iterator[BinaryIO]:
        """Open a file to index it. It can seek, and leaving the block raises DatasetChanged if it changed meanwhile."""
        if is_url(file.path):
            self.allow(file.path)
            with self.remote.open(file) as stream:
                yield stream
            return
        descriptor = self.descriptor(file)
        try:
            self.check(file, descriptor)
            with open(descriptor, "rb", closefd=False) as stream:
                yield stream
            self.check(file, descriptor)
        finally:
            os.close(descriptor)

    def has_ranges(self, file: File) -> bool:
        """Whether a part of the file can be read by itself. Some web servers send only whole files."""
        return not is_url(file.path) or self.remote.has_ranges(file)

    def unchanged(self, file: File) -> None:
        """Raise DatasetChanged if a local file, whose contents the index holds, has changed."""
        if not is_url(file.path):
            self.check(file, file.path)

    def descriptor(self, file: File) -> int:
        """Open a local file for the caller to `check` and close. It does not block if a FIFO has taken its place."""
        try:
            descriptor = os.open(file.path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
        except OSError as error:
            self.allow(file.path)
            if error.errno in (*ABSENT, errno.ENXIO):
                raise file.changed() from error
            raise StorageError(f"cannot open {file.path}: {error.strerror}", file=file.path) from error
        if not self.context.trusted:
            try:
                self._allow_opened(file, descriptor)
            except BaseException:
                os.close(descriptor)
                raise
        return descriptor

    def check(self, file: File, target: int | str) -> None:
        """Raise DatasetChanged unless a descriptor or a local path is still the indexed file."""
        try:
            status = os.stat(target)
        except OSError as error:
            if error.errno in (*ABSENT, errno.ESTALE):
                raise file.changed() from error
            raise StorageError(f"cannot read {file.path}: {error.strerror}", file=file.path) from error
        if status.st_size != file.size or status.st_mtime_ns != file.stamp or not stat.S_ISREG(status.st_mode):
            raise file.changed()

    def _allow_opened(self, file: File, descriptor: int) -> None:
        """Judge the file that was opened and not its name, which may have become a link since any earlier check."""
        if sys.platform == "linux":
            real = os.readlink(f"/proc/self/fd/{descriptor}")
        else:
            real = os.path.realpath(file.path)
            if not os.path.samestat(os.lstat(real), os.fstat(descriptor)):
                raise file.changed()
        folder = real.rpartition("/")[0]
        if folder not in self._allowed:
            self.context.resolve(real)
            if real not in map(os.path.realpath, self.context.roots):  # A root that is one file opens no folder.
                self._allowed.add(folder)
