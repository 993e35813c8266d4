"""Object storage for a process in which obstore cannot run.

obstore has one set of threads for the life of a process. A fork of a process that has used it inherits their state
without the threads, and hangs. Such a fork sends its calls to a fresh interpreter, which runs this module.
"""

import contextlib
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import Any

from dataservice.sources.buckets import Buckets
from dataservice.sources.file import File
from dataservice_client.errors import DataServiceError, StorageError


class Relay(Buckets):
    def __init__(self) -> None:
        self._lines = threading.local()
        self._control, theirs = socket.socketpair()
        with theirs:  # It ends when this end closes.
            self._process = subprocess.Popen([sys.executable, "-P", "-m", __name__], stdin=theirs.fileno())

    def stat(self, url: str) -> File:
        return File(*self._call("stat", url))

    def fetch(self, file: File, start: int, length: int) -> bytes:
        return bytes(self._call("fetch", file, start, length))

    def objects(self, url: str) -> Iterator[File]:
        yield from self._call("objects", url)

    def folders(self, url: str) -> list[str]:
        return list(self._call("folders", url))

    def _call(self, method: str, *arguments: Any) -> Any:
        try:
            # Taken while in use, so that a call that is interrupted leaves no reply for the next to find.
            line = vars(self._lines).pop("line", None) or self._new_line()
            line.send((method, arguments))
            reply = line.recv()
        except (OSError, EOFError) as error:
            raise StorageError(f"the process that reads object storage has ended: {error!r}") from error
        self._lines.line = line
        if isinstance(reply, DataServiceError):
            raise reply
        return reply

    def _new_line(self) -> Connection:
        ours, theirs = socket.socketpair()
        with theirs:
            socket.send_fds(self._control, [b"+"], [theirs.fileno()])
        return Connection(ours.detach())


def _answer(buckets: Buckets, line: Connection) -> None:
    with line, contextlib.suppress(OSError, EOFError):
        while True:
            method, arguments = line.recv()
            try:
                reply = getattr(buckets, method)(*arguments)
                line.send(list(reply) if method == "objects" else reply)
            except DataServiceError as error:
                line.send(error)


def _serve() -> None:
    buckets, control = Buckets(), socket.socket(fileno=0)
    with contextlib.suppress(KeyboardInterrupt):
        while descriptors := socket.recv_fds(control, 1, 1)[1]:
            threading.Thread(target=_answer, args=(buckets, Connection(descriptors[0])), daemon=True).start()


if __name__ == "__main__":
    _serve()
