"""The inside of a worker process: takes calls from a socket, one at a time, and answers them."""

import contextlib
import errno
import functools
import itertools
import os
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
from dataservice.engine.budget import tune_malloc
from dataservice.engine.recipe import Made
from dataservice.engine.rows import NO_SAMPLE, Watch
from dataservice.engine.worker import Worker
from dataservice_client.errors import DataServiceError, LimitExceeded, WorkerError

LENGTH = struct.Struct("<Q")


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
        if isinstance(error, OSError) and error.errno == errno.ENOMEM:
            return message("error", LimitExceeded("a worker ran out of address space on this request").to_json())
        failure = WorkerError(f"a worker failed: {type(error).__name__}: {error}", traceback=traceback.format_exc())
        return message("error", failure.to_json())


def _send_progress(sock: socket.socket) -> None:
    sent, reports = 0.0, itertools.count()

    def listener(what: str, done: int, total: int | None) -> None:
        nonlocal sent
        if time.monotonic() - sent > 0.2:
            sent = time.monotonic()
            # The number lets a client tell work that goes on from work that hangs.
            sock.sendall(message("progress", {"what": what, "done": done, "total": total, "report": next(reports)}))

    progress.listener = listener


def run_once(sock: socket.socket, call: Callable[[], Any]) -> None:
    _send_progress(sock)
    sock.sendall(_reply(call))


class WorkerProcess(Worker):
    def serve(self, sock: socket.socket, cell: "memoryview[int]") -> None:
        _tune()
        _send_progress(sock)
        Watch.cell = cell
        if self._cache.on_disk:
            with contextlib.suppress(OSError):  # Its predecessor may have died of a file that was cut short.
                self._cache.repair()
        self._sock, self._has_made = sock, False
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
        # Memory may have run out through what this process has gathered, so a fresh one has a try first.
        worn = method == "make" and self._has_made
        self._has_made |= method == "make"
        try:
            result = getattr(self, method)(key, *args, **keywords)
        except (MemoryError, OSError) as error:
            if worn and getattr(error, "errno", errno.ENOMEM) == errno.ENOMEM:
                _make_way()
            raise
        if worn and isinstance(result, Made) and result.error and "MemoryError" in result.error["detail"]:
            _make_way()
        return result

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


def _make_way() -> None:
    Watch.cell[0] = NO_SAMPLE  # The sample is not to blame.
    os._exit(errno.ENOMEM)


def _tune() -> None:
    import cv2

    cv2.setNumThreads(0)
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)
    tune_malloc(map_from=None, keep=512 << 20)
    with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "w") as score:
        score.write("500")  # If memory runs out, lose a worker, which is replaced, rather than the server.
