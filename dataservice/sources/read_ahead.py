"""Asks the kernel for local files before they are read, but only while reads are seen to wait for the disk."""

import contextlib
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from dataservice.sources.file import File, Span
from dataservice_client.errors import DataServiceError

_THREADS = 8  # On a network file system, opening a file waits too.
_FILES_PER_WAIT = 32
_MOST_CREDIT = 4096


class ReadAhead:
    """Each read that waited pays for some to be announced. In the page cache none waits, and this does nothing."""

    def __init__(self) -> None:
        self.credit = 0
        self._announced: set[Span] = set()
        self._threads: tuple[int, ThreadPoolExecutor] | None = None

    def note(self, seconds: float, length: int) -> None:
        if seconds > 150e-6 + length * 0.5e-9 and hasattr(os, "posix_fadvise"):
            self.credit = min(self.credit + _FILES_PER_WAIT, _MOST_CREDIT)

    def announce(self, spans: Sequence[Span], opener: Callable[[File], int]) -> None:
        new = [span for span in spans if span not in self._announced]  # A batch is announced twice.
        self._announced = set(spans)
        self.credit = max(0, self.credit - len(new))
        if self._threads is None or self._threads[0] != os.getpid():
            self._threads = (os.getpid(), ThreadPoolExecutor(_THREADS, "read-ahead"))
        for first in range(min(_THREADS, len(new))):
            self._threads[1].submit(_advise, new[first::_THREADS], opener)


def _advise(spans: Sequence[Span], opener: Callable[[File], int]) -> None:
    for file, start, length in spans:
        with contextlib.suppress(OSError, DataServiceError):  # The read will report it.
            descriptor = opener(file)
            try:
                os.posix_fadvise(descriptor, start, length, os.POSIX_FADV_WILLNEED)
            finally:
                os.close(descriptor)
