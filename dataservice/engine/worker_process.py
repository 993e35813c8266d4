"""The inside of a worker process: takes calls from a socket, one at a time, and answers them."""

import contextlib
import ctypes
import functools
import pickle
import select
import socket
import struct
import sys
import time
import traceback
from collections import deque
from collections.abc import Callable
from typing import Any

from dataservice.config.context import progress
from dataservice.engine.rows import Watch
from dataservice.engine.worker import Worker
from dataservice_client.errors import DataServiceError, LimitExceeded, WorkerError

LENGTH = struct.Struct("<Q")
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def message(*parts: Any) -> bytes:
    body = pickle.dumps(parts, 5)
    return LENGTH.pack(len(body)) + body


def _reply(call: Callable[[], Any]) -> bytes:
    try:
        return message("done", call())
    except DataServiceError as error:
        return message("error", error.to_json())
    except MemoryError:
        return message("error", LimitExceeded("a worker ran out of memory on this request").to_json())
    except Exception as error:
        failure = WorkerError(f"a worker failed: {type(error).__name__}: {error}", traceback=traceback.format_exc())
        return message("error", failure.to_json())


def _send_progress(sock: socket.socket) -> None:
    sent = 0.0

    def listener(what: str, done: int, total: int | None) -> None:
        nonlocal sent
        if time.monotonic() - sent > 0.2:
            sent = time.monotonic()
            sock.sendall(message("progress", {"what": what, "done": done, "total": total}))

    progress.listener = listener


def run_once(sock: socket.socket, call: Callable[[], Any]) -> None:
    _send_progress(sock)
    sock.sendall(_reply(call))


class WorkerProcess(Worker):
    def serve(self, sock: socket.socket, cell: "memoryview[int]") -> None:
        _tune()
        _send_progress(sock)
        Watch.cell = cell
        self._sock = sock
        self._poll = select.poll()
        self._poll.register(sock, select.POLLIN)
        self._next: deque[tuple[Any, ...]] = deque()
        self.look_ahead = self._peek
        with contextlib.suppress(EOFError, ConnectionError):
            while True:
                call = self._next.popleft() if self._next else self._receive()
                sock.sendall(_reply(functools.partial(self._call, *call)))

    def _call(self, method: str, key: str, lesson: tuple[bytes, list[str]] | None, args: Any, keywords: Any) -> Any:
        if lesson:
            self.learn(key, pickle.loads(lesson[0]), lesson[1])
        return getattr(self, method)(key, *args, **keywords)

    def _exactly(self, size: int) -> bytearray:
        data = bytearray(size)
        rest = memoryview(data)
        while rest:
            count = self._sock.recv_into(rest)
            if not count:
                raise EOFError
            rest = rest[count:]
        return data

    def _receive(self) -> tuple[Any, ...]:
        parts: tuple[Any, ...] = pickle.loads(self._exactly(LENGTH.unpack(self._exactly(LENGTH.size))[0]))
        return parts

    def _peek(self) -> None:
        """Start to fetch the next task's files, so that they arrive while this task's are decoded."""
        if not self._next and self._poll.poll(0):
            self._next.append(call := self._receive())
            if call[0] == "make":
                self.prefetch(call[1], call[3][0])

    def imported_torch(self, torch: Any) -> None:
        torch.set_num_threads(1)


def _tune() -> None:
    import cv2

    cv2.setNumThreads(0)
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        # Keep freed memory for the next sample. By default every large array gets new pages, at five times the cost.
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, 512 << 20)
    with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "w") as score:
        score.write("500")  # If memory runs out, lose a worker, which is replaced, rather than the server.
