"""A program's private server: a child that runs the engine for one loader, and can be reached by no one else."""

import asyncio
import contextlib
import json
import logging
import multiprocessing.reduction
import multiprocessing.util
import os
import signal
import socket
import threading
import weakref
from dataclasses import dataclass
from typing import Any

import psutil

from dataservice.config.specs import PoolSpec, parse
from dataservice.embedded.definition import Definition
from dataservice.embedded.node_cache import Cache
from dataservice.engine import forking, same_host
from dataservice.engine.cache_file import CacheFile
from dataservice.engine.core import Engine, Session
from dataservice.engine.recipe import Recipe, StreamRequest
from dataservice_client.errors import ConfigError, WorkerError
from dataservice_client.transports.base import Connection
from dataservice_client.transports.shared import SharedConnection

_GRACE_SECONDS = 2
_STARTS = 3


@dataclass(frozen=True)
class Settings:
    definition: Definition
    pool: PoolSpec
    cache: Cache
    slot_bytes: int

    def __reduce__(self) -> tuple[Any, ...]:
        file = self.cache.file
        sent = multiprocessing.reduction.DupFd(file.fd), file.on_disk, file.stores
        return _received, (self.definition, self.pool, sent, self.slot_bytes)


def _received(definition: Definition, pool: PoolSpec, sent: tuple[Any, bool, bool], slot_bytes: int) -> Settings:
    file = CacheFile(sent[0].detach(), on_disk=sent[1], stores=sent[2])
    return Settings(definition, pool, Cache(file), slot_bytes)


def _run(settings: Settings, control: socket.socket, parent: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    log = logging.getLogger("dataservice")
    log.setLevel(log.level or logging.WARNING)  # A script that logs its own progress does not want a server's.
    engine = Engine(settings.cache.file, settings.slot_bytes)
    asyncio.SelectorEventLoop().run_until_complete(_serve(engine, settings, control, parent))


async def _serve(engine: Engine, settings: Settings, control: socket.socket, parent: int) -> None:
    loop, stop, serving = asyncio.get_running_loop(), asyncio.Event(), set()

    async def recipe(request: StreamRequest) -> Recipe:
        return settings.definition.recipe(request)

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

    engine.configure({"default": settings.pool})
    serving.add(loop.create_task(engine.watch()))
    loop.add_reader(control, accept)
    loop.add_signal_handler(signal.SIGTERM, stop.set)
    # The control socket's end is not enough: the parent's other children may hold it open after a `kill -9`.
    while os.getppid() == parent and not stop.is_set():
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(stop.wait(), 0.2)
    loop.remove_reader(control)
    await engine.close()
    for task in serving:
        task.cancel()
    await asyncio.gather(*serving, return_exceptions=True)


class _Child:
    """One server process. Any thread may end it, and several may at once."""

    def __init__(self, settings: Settings, *, spawn: bool) -> None:
        self.control, theirs = socket.socketpair()
        self._owner = os.getpid()
        self._spawned: Any = None
        with theirs:
            pid = self._spawn(settings, theirs) if spawn else forking.fork(lambda: self._forked(settings, theirs))
        self._process = psutil.Process(pid)

    def _forked(self, settings: Settings, control: socket.socket) -> None:
        self.control.close()
        # As multiprocessing's own children do. Or a dataset's Manager proxies would share the trainer's connection.
        multiprocessing.util._run_after_forkers()  # type: ignore[attr-defined]
        _run(settings, control, self._owner)

    def _spawn(self, settings: Settings, control: socket.socket) -> int:
        context = multiprocessing.get_context("spawn")
        process = context.Process(target=_run, args=(settings, control, self._owner), daemon=True)
        try:
            process.start()
        except Exception as error:  # Pickling a user's objects may raise anything.
            self.control.close()
            raise ConfigError(f"cannot spawn workers: {error}; leave out multiprocessing_context") from error
        self._spawned = process
        return int(process.pid or 0)

    def end(self) -> None:
        if os.getpid() == self._owner:
            with contextlib.suppress(OSError):
                self.control.shutdown(socket.SHUT_RDWR)
            if not self._ended_within(_GRACE_SECONDS):
                with contextlib.suppress(psutil.NoSuchProcess):
                    self._process.kill()
                self._ended_within(_GRACE_SECONDS)
        self.control.close()

    def _ended_within(self, seconds: float) -> bool:
        if self._spawned:
            self._spawned.join(seconds)
            return not self._spawned.is_alive()
        return not psutil.wait_procs([self._process], seconds)[1]


def _end_all(children: list[_Child]) -> None:
    for child in children:
        child.end()


class PrivateServer:
    """Connections are socket pairs, of which the server is handed one end."""

    def __init__(self, settings: Settings, *, spawn: bool) -> None:
        self._settings: Settings | None = settings
        self._spawn, self.owner = spawn, os.getpid()
        self._starts = 1
        self._current = [_Child(settings, spawn=spawn)]
        weakref.finalize(self, _end_all, self._current)

    def __str__(self) -> str:
        return "this loader's workers"

    def stop(self) -> None:
        """Return when the processes have gone."""
        self._settings = None
        _end_all(self._current)

    def __call__(self, request: dict[str, Any]) -> Connection:
        ours, theirs = socket.socketpair()
        with theirs:
            child = self._current[0]
            try:
                socket.send_fds(child.control, [b"\0"], [theirs.fileno()], socket.MSG_NOSIGNAL)
            except OSError:
                ours.close()
                theirs.close()
                self._replace(child)
                raise  # The stream asks again, of the next server.
        connection = SharedConnection(ours, "", request, None)
        connection.objects, self._starts = True, 0
        return connection

    def _replace(self, dead: _Child) -> None:
        dead.end()
        settings = self._settings
        if settings is None or not threading.main_thread().is_alive():
            raise WorkerError("the loader was closed")
        if self._starts >= _STARTS:
            hint = "; with spawn, the script needs an `if __name__ == '__main__':` guard" if self._spawn else ""
            raise WorkerError(f"the loader's server process ended as it started, {_STARTS} times; see stderr{hint}")
        if self._current[0] is dead:
            self._starts += 1
            self._current[0] = _Child(settings, spawn=self._spawn)
            if self._settings is None:
                self.stop()
