"""A child process as the event loop sees it: messages from it, and its end."""

import asyncio
import contextlib
import os
import pickle
import signal
import socket
import time
from collections.abc import Callable
from typing import Any, TypeVar

from dataservice.engine import forking
from dataservice.engine.worker_process import LENGTH, run_once
from dataservice_client.errors import WorkerError, from_json

T = TypeVar("T")


class Child(asyncio.Protocol):
    """`ended` is told the cause, once the process can no longer write to shared memory."""

    def __init__(
        self, main: Callable[[socket.socket], None], heard: Callable[[str, Any], None], ended: Callable[[str], None]
    ) -> None:
        self._heard, self._ended = heard, ended
        ours, theirs = socket.socketpair()
        with theirs:
            try:
                self.pid = forking.fork_worker(lambda: main(theirs), [theirs.fileno()])
            except OSError:
                ours.close()
                raise
        self._transport: Any = None
        self._unsent: list[bytes] = []
        self._received = bytearray()
        self._status: int | None = None
        self._stopped = self.dying = False
        self._loop = asyncio.get_running_loop()
        self._connecting = self._loop.create_task(self._loop.connect_accepted_socket(lambda: self, ours))

    def connection_made(self, transport: Any) -> None:
        self._transport = transport
        if self.dying:
            transport.abort()
        elif self._unsent:
            transport.write(b"".join(self._unsent))
        self._unsent = []

    def send(self, data: bytes) -> None:
        if self._transport is None:
            self._unsent.append(data)
        elif not self._transport.is_closing():
            self._transport.write(data)

    def data_received(self, data: bytes) -> None:
        received = self._received
        received += data
        while len(received) >= LENGTH.size and len(received) >= (end := LENGTH.size + LENGTH.unpack_from(received)[0]):
            kind, value = pickle.loads(memoryview(received)[LENGTH.size : end])
            del received[:end]
            if not self.dying:
                self._heard(kind, value)

    def connection_lost(self, exc: Exception | None) -> None:
        self.kill()

    def poll(self) -> str:
        """Return "running", "stopped" or "ended". Its socket alone does not tell: its own children may hold that."""
        if self._status is None:
            pid, status = os.waitpid(self.pid, os.WNOHANG | os.WUNTRACED | os.WCONTINUED)
            if pid and (os.WIFSTOPPED(status) or os.WIFCONTINUED(status)):
                self._stopped = os.WIFSTOPPED(status)
            elif pid:
                self._status = os.waitstatus_to_exitcode(status)
        return "ended" if self._status is not None else "stopped" if self._stopped else "running"

    def kill(self, cause: str | None = None) -> None:
        if self.dying:
            return
        self.dying = True
        if self._status is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)
        if self._transport:
            self._transport.abort()
        self._reap(cause, time.monotonic())

    def _reap(self, cause: str | None, since: float) -> None:
        # One that is stuck in the kernel for a second will run no more of its own code, so need not be waited for.
        if self.poll() != "ended" and time.monotonic() - since < 1:
            self._loop.call_later(0.002, self._reap, cause, since)
            return
        self._ended(cause or _describe(self._status))
        self._bury()

    def _bury(self) -> None:
        if self.poll() != "ended":
            self._loop.call_later(1, self._bury)


def _describe(status: int | None) -> str:
    if status is None or status >= 0:
        return f"it exited with status {status}"
    hint = ", as when memory runs out" if -status == signal.SIGKILL else ""
    names = {each.value: each.name for each in signal.Signals}
    return f"it was killed by {names.get(-status, f'signal {-status}')}{hint}"


async def in_child(call: Callable[[], T], what: str, on_progress: Callable[[Any], None]) -> T:
    """Run slow or unsafe work in a new process, which is killed if this is cancelled, and tried again if it dies."""
    loop = asyncio.get_running_loop()
    for _ in range(3):
        reply: asyncio.Future[tuple[str, Any]] = loop.create_future()

        def heard(kind: str, value: Any, reply: asyncio.Future[tuple[str, Any]] = reply) -> None:
            if kind == "progress":
                on_progress(value)
            elif not reply.done():
                reply.set_result((kind, value))

        child = Child(lambda sock: run_once(sock, call), heard, lambda cause: heard("ended", cause))
        try:
            state = "running"
            while not (await asyncio.wait([reply], timeout=1))[0]:
                before, state = state, child.poll()
                if state == "ended" or before == state == "stopped":
                    child.kill()
        finally:
            child.kill()
        kind, value = reply.result()
        if kind == "error":
            raise from_json(value)
        if kind == "done":
            result: T = value
            return result
    raise WorkerError(f"{what} ended its process three times: {value}")
