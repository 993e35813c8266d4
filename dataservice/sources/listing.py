"""Many files under one root, one a sample: finding them, saving them in an index, and reading them by number.

listing = Listing.of(storage, root, names)          # or Listing.walk(storage, root, suffixes)
version = hashing.digest("MySource", listing.version, ...)
index = Index.ensure(context, ["MySource", root], version, listing.save)
files = FileTable(storage, index, listing)          # keep this; files.read(7) gives bytes
"""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from dataservice.config.context import is_url, progress
from dataservice.hashing import Indices
from dataservice.sources.file import MISSING, File, is_hidden, join
from dataservice.sources.index import Index, IndexWriter, checksum
from dataservice.sources.stat_loop import LINK, StatLoop
from dataservice.sources.storage import Storage
from dataservice_client.errors import ConfigError
from dataservice_client.wire import Array


def pack(names: Sequence[str], prefix: str = "") -> bytes:
    """Join names, each ended by a NUL: the form in which the index and the system calls both take them."""
    return os.fsencode(prefix + f"\0{prefix}".join(names) + "\0") if names else b""


def unpack(names: bytes) -> list[str]:
    return os.fsdecode(names).split("\0")[:-1]


@dataclass
class Listing:
    root: str
    names: bytes
    """As `pack` joins them. A name is relative to `root`, absolute, or a URL."""
    stats: Array
    """Shaped (files, 3): the size, stamp and ctime of each `File`."""

    @classmethod
    def of(cls, storage: Storage, root: str, names: Sequence[str] | bytes) -> Self:
        """Describe the named files, in that order. One that is missing is kept, and reading it is a DecodeError."""
        if not isinstance(names, bytes):
            if any("\0" in name for name in names):
                raise ConfigError(f"a file name under {root} holds a NUL character")
            names = pack(names)
        if is_url(root) or b"://" in names:
            paths = [join(root, name) for name in unpack(names)]
            for path in paths:
                storage.allow(path)
            found = storage.remote.stat_many([path for path in paths if is_url(path)])
            return cls(root, names, _stats(found.get(path) or storage.stat(path) for path in paths))
        if not storage.context.trusted:
            for folder in {os.path.dirname(name) for name in unpack(names)}:
                storage.allow(join(root, folder))
        with StatLoop(follow=storage.context.trusted) as loop:
            loop.add(root, names)
            return cls(root, names, loop.results())._with_links_followed(storage)

    @classmethod
    def walk(cls, storage: Storage, root: str, suffixes: tuple[str, ...]) -> tuple[Self, list[tuple[str, int]]]:
        """List the files at any depth whose names end in one of the lower-case `suffixes`, leaving out hidden ones.

        Also returns every folder, with how many files lie directly in it. Both are in torchvision's order: by top
        folder, then by folder, then by name. The root is the folder "".
        """
        if is_url(root):
            return cls._walk_objects(storage, root, suffixes)
        if not os.path.isdir(root):
            raise ConfigError(f"{root} does not exist or is not a folder")
        folders, parts, total = [], [], 0
        with StatLoop(follow=storage.context.trusted) as loop:
            for folder, names in _walk(storage, root):
                names = [name for name in names if name.lower().endswith(suffixes) and name[0] != "."]
                names.sort()
                loop.add(join(root, folder), pack(names))
                folders.append((folder, len(names)))
                parts.append(pack(names, f"{folder}/" if folder else ""))
                total += len(names)
                progress("listing files", total)
            stats = np.split(loop.results(), np.cumsum([count for _, count in folders]))
        order = sorted(range(len(folders)), key=lambda at: _folder_order(folders[at][0]))
        listing = cls(root, b"".join(parts[at] for at in order), np.concatenate([stats[at] for at in order]))
        return listing._with_links_followed(storage), [folders[at] for at in order]

    @classmethod
    def _walk_objects(
        cls, storage: Storage, root: str, suffixes: tuple[str, ...]
    ) -> tuple[Self, list[tuple[str, int]]]:
        storage.allow(root)
        by_folder: dict[str, list[tuple[str, File]]] = {}
        for file in storage.remote.objects(root):
            name = file.path[len(root.rstrip("/")) + 1 :]
            if not any(map(is_hidden, name.split("/"))):
                files = by_folder.setdefault(name.rpartition("/")[0], [])
                if name.lower().endswith(suffixes):
                    files.append((name, file))
        folders = sorted(by_folder, key=_folder_order)
        found = [entry for folder in folders for entry in sorted(by_folder[folder])]
        listing = cls(root, pack([name for name, _ in found]), _stats(file for _, file in found))
        return listing, [(folder, len(by_folder[folder])) for folder in folders]

    def _with_links_followed(self, storage: Storage) -> Self:
        for row in np.flatnonzero(self.stats[:, 0] == LINK).tolist():
            self.stats[row] = storage.stat(join(self.root, self.name(row)))[1:]
        return self

    def __len__(self) -> int:
        return len(self.stats)

    def name(self, row: int) -> str:
        return os.fsdecode(self.names[self._bounds[row] : self._bounds[row + 1] - 1])

    def files(self) -> list[File]:
        rows = zip(unpack(self.names), self.stats.tolist(), strict=True)
        return [File(join(self.root, name), *stats) for name, stats in rows]

    def without_first(self, count: int) -> Self:
        return type(self)(self.root, self.names[self._bounds[count] :], self.stats[count:]) if count else self

    @property
    def missing(self) -> Array:
        """The rows that name no regular file."""
        return np.flatnonzero(self.stats[:, 0] == MISSING)

    @cached_property
    def fingerprint(self) -> str:
        """A digest of the names and sizes, the same wherever the root lies."""
        return checksum(self.names, self.stats[:, 0])

    @cached_property
    def version(self) -> str:
        return checksum(os.fsencode(self.root), self.fingerprint.encode(), self.stats)

    def save(self, writer: IndexWriter, table: str = "files") -> None:
        writer.add(table, self.names)
        writer.add(f"{table}.bounds", self._bounds)
        writer.add(f"{table}.stats", self.stats[:, :2])

    @cached_property
    def _bounds(self) -> Array:
        return np.concatenate([[0], np.flatnonzero(np.frombuffer(self.names, np.uint8) == 0) + 1])


class FileTable:
    """A saved `Listing`, read by row. It pickles small."""

    def __init__(self, storage: Storage, index: Index, listing: Listing, table: str = "files") -> None:
        self.storage, self._index, self._table = storage, index, table
        self._root, self._length = listing.root, len(listing)
        self._remote = is_url(listing.root) or b"://" in listing.names

    def __len__(self) -> int:
        return self._length

    @property
    def is_slow(self) -> bool:
        """Whether reads wait, for a network or a disk, so that prefetching pays."""
        return self._remote or self.storage.is_cold

    def name(self, row: int) -> str:
        return os.fsdecode(self._index.record(self._table, row)[:-1])

    def __getitem__(self, row: int) -> File:
        stats = self._index[f"{self._table}.stats"]
        return File(join(self._root, self.name(row)), stats.item(row, 0), stats.item(row, 1))

    def read(self, row: int) -> bytes:
        return self.storage.read(self[row])

    def prefetch(self, rows: Indices) -> None:
        if self.is_slow:
            self.storage.prefetch((file, 0, file.size) for file in map(self.__getitem__, rows.tolist()))


def _stats(files: Iterable[File]) -> Array:
    return np.array([file[1:] for file in files], np.int64).reshape(-1, 3)


def _folder_order(folder: str) -> tuple[str, str]:
    return folder.partition("/")[0], folder


def _walk(storage: Storage, root: str) -> Iterator[tuple[str, list[str]]]:
    """Yield each folder with its other entries. Links are followed, but not into a folder that contains them."""
    pending: list[tuple[str, tuple[tuple[int, int], ...]]] = [("", ())]
    while pending:
        folder, above = pending.pop()
        path = join(root, folder)
        storage.allow(path)
        try:
            status = os.stat(path)
            identity = (status.st_dev, status.st_ino)
            if identity in above:
                continue
            with os.scandir(path) as scan:
                entries = list(scan)
        except OSError as error:
            raise ConfigError(f"cannot list {path}: {error.strerror}") from error
        names = [entry.name for entry in entries if entry.is_file(follow_symlinks=False)]
        if len(names) < len(entries):
            for entry in entries:
                if entry.is_file(follow_symlinks=False) or is_hidden(entry.name):
                    continue
                if os.path.isdir(entry):
                    pending.append((f"{folder}/{entry.name}" if folder else entry.name, (*above, identity)))
                else:
                    names.append(entry.name)
        yield folder, names
