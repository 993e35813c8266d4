"""The specs that were registered through the API: one file each, so servers may share the directory."""

import json
import logging
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from dataservice_client.errors import StorageError

log = logging.getLogger(__name__)

FORMAT_VERSION = 1


def write_durably(path: Path, data: bytes) -> None:
    """After a crash, the file is the old one or the new one, and after returning it is the new one."""
    for folder in reversed([folder for folder in path.parents if not folder.exists()]):
        folder.mkdir(exist_ok=True, mode=0o700)
        _sync(folder.parent)
    with tempfile.NamedTemporaryFile(dir=path.parent, prefix=".", delete=False) as file:
        try:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
            os.replace(file.name, path)
        except OSError:
            os.unlink(file.name)
            raise
    _sync(path.parent)


def _sync(folder: Path) -> None:
    fd = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)


class Store:
    def __init__(self, state_dir: Path) -> None:
        self._folder = state_dir / "specs"

    def load(self, kind: str) -> Iterator[tuple[str, dict[str, Any]]]:
        for path in sorted((self._folder / kind).glob("*.json")):
            try:
                record = json.loads(path.read_bytes())
                if record["format"] != FORMAT_VERSION:
                    raise ValueError(f"its format is {record['format']!r}, and this server reads {FORMAT_VERSION}")
            except (OSError, ValueError, KeyError, TypeError) as error:
                log.error("leaving a stored spec unread", extra={"file": str(path), "cause": repr(error)})
            else:
                yield path.stem, record

    def save(self, kind: str, name: str, record: dict[str, Any]) -> None:
        try:
            write_durably(
                self._folder / kind / f"{name}.json", json.dumps({"format": FORMAT_VERSION, **record}).encode()
            )
        except OSError as error:
            raise StorageError(f"cannot save {name!r} in the state directory: {error.strerror}") from error

    def delete(self, kind: str, name: str) -> None:
        try:
            (self._folder / kind / f"{name}.json").unlink(missing_ok=True)
            _sync(self._folder / kind)
        except OSError as error:
            raise StorageError(f"cannot remove {name!r} from the state directory: {error.strerror}") from error
