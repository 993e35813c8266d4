"""Text files as people save them, a line at a time."""

import io
import os
import posixpath
from collections.abc import Iterator
from typing import BinaryIO

from dataservice.config.context import is_url, progress
from dataservice.sources.file import File, join
from dataservice.sources.storage import Storage
from dataservice_client.errors import ConfigError

LINE_BYTES = 256 << 20


def line_error(path: str, number: int, cause: str) -> ConfigError:
    """The error for a line that cannot be read in one way only."""
    return ConfigError(f"{path}, line {number}: {cause}", file=path, line=number)


def not_utf8(path: str, number: int) -> ConfigError:
    return line_error(path, number, "this is not UTF-8 text, or it holds a NUL; save the file as UTF-8")


def read_lines(storage: Storage, file: File) -> Iterator[tuple[int, str]]:
    """Yield the number and text of each line of a UTF-8 file that is not blank.

    A byte-order mark and the line's end (LF, CRLF or CR) are removed; spaces and tabs are left to the caller.
    """
    with storage.open(file) as stream:
        for number, line in decoded_lines(file, stream):
            if line and not line.isspace():
                yield number, line.removesuffix("\n")


def decoded_lines(file: File, stream: BinaryIO) -> Iterator[tuple[int, str]]:
    """Yield every line with its number, ended by LF."""
    # Undecodable bytes are let through at first, so that the error can name their line.
    text = io.TextIOWrapper(stream, "utf-8", "surrogateescape")
    for number, line in enumerate(iter(lambda: text.readline(LINE_BYTES), ""), start=1):
        if len(line) == LINE_BYTES:
            raise line_error(file.path, number, f"it is longer than the limit of {LINE_BYTES} characters")
        if "\0" in line or (not line.isascii() and not _encodes(line)):
            raise not_utf8(file.path, number)
        if number % 65_536 == 0 and stream.seekable():
            progress(f"reading {file.path}", stream.tell(), file.size)
        # Files that were joined together have a mark at the start of each part.
        yield number, line.removeprefix("\ufeff")


def listed_path(text: str) -> str:
    """Return a path as a list file writes it, without the spaces around it and with slashes for backslashes."""
    text = text.strip()
    if is_url(text):
        return text
    text = text.replace("\\", "/")
    text = text if text.isascii() else os.fsdecode(text.encode())  # Names on disk are UTF-8, whatever the locale.
    return posixpath.normpath(text) if "./" in text or "//" in text else text


def _encodes(line: str) -> bool:
    try:
        line.encode()
    except UnicodeEncodeError:
        return False
    return True


def under(folder: str, name: str) -> str:
    """Put a relative `folder`, which may be empty, before a listed path that is relative."""
    return join(folder, name) if folder and name else name
