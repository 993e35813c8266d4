"""A program's private server: a fork that runs the engine for one loader, and can be reached by no one else."""

import asyncio
import contextlib
import json
import os
import signal
import socket
import weakref
from collections.abc import Callable
from typing import Any

from dataservice.config.specs import PoolSpec, parse
from dataservice.engine import forking, same_host
from dataservice.engine.cache_file import CacheFile
from dataservice.engine.core import Engine, Session
from dataservice.engine.recipe import Recipe, StreamRequest
from dataservice_client.transports.base import Connection
from dataservice_client.transports.shared import SharedConnection

Resolve = Callable[[StreamRequest], Recipe]


async def _serve(engine: Engine, control: socket.socket, resolve: Resolve, pool: PoolSpec, parent: int) -> None:
    loop, stop, serving = asyncio.get_running_loop(), asyncio.Event(), set()

    async def recipe(request: StreamRequest) -> Recipe:
        return resolve(request)

    def begin(request: bytes) -> Session:
        return engine.session(parse(StreamRequest, json.loads(request)), recipe, "shared")

    def accept() -> None:
        fds = socket.recv_fds(control, 1, 1)[1]
        if not fds:
            stop.set()
            return
        task = loop.create_task(same_host.serve(engine, socket.socket(fileno=fds[0]), lambda _: True, begin))
        serving.add(task)
        task.add_done_callback(serving.discard)

    engine.configure({"default": pool})
    serving.add(loop.create_task(engine.watch()))
    loop.add_reader(control, accept)
    loop.add_signal_handler(signal.SIGTERM, stop.set)
    # The control socket's end is not enough: the parent's other children may hold it open after a `kill -9`.
    while os.getppid() == parent and not stop.is_set():
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(stop.wait(), 0.2)
    loop.remove_reader(control)
    await engine.close()


def _stop(pid: int, owner: int, control: socket.socket) -> None:
    control.close()
    if os.getpid() == owner:
        with contextlib.suppress(ProcessLookupError, ChildProcessError):
            if not os.waitpid(pid, os.WNOHANG)[0]:
                os.kill(pid, signal.SIGTERM)
                os.kill(pid, signal.SIGCONT)
                os.waitpid(pid, 0)


class PrivateServer:
    """Connections are socket pairs, of which the server is handed one end."""

    def __init__(self, resolve: Resolve, pool: PoolSpec, cache: CacheFile, slot_bytes: int) -> None:
        self._settings = resolve, pool, cache, slot_bytes
        self._start()

    def _start(self) -> None:
        resolve, pool, cache, slot_bytes = self._settings
        self._control, theirs = socket.socketpair()
        self.owner = os.getpid()

        def main() -> None:
            self._control.close()
            asyncio.new_event_loop().run_until_complete(
                _serve(Engine(cache, slot_bytes), theirs, resolve, pool, self.owner)
            )

        with theirs:
            self.pid = forking.fork(main)
        self.stop = weakref.finalize(self, _stop, self.pid, self.owner, self._control)

    def __str__(self) -> str:
        return "this loader's workers"

    def __call__(self, request: dict[str, Any]) -> Connection:
        ours, theirs = socket.socketpair()
        with theirs:
            try:
                socket.send_fds(self._control, [b"\0"], [theirs.fileno()])
            except OSError:
                ours.close()
                if self.stop.alive:  # It was killed. The stream will ask again, of the next one.
                    self.stop()
                    self._start()
                raise
        connection = SharedConnection(ours, "", request, None)
        connection.objects = True
        return connection
