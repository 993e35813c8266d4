"""Admits same-host clients: each gets a single-use ticket over HTTP, where its token is checked."""

import asyncio
import secrets
import socket
import sys
import time
from collections.abc import Callable

from dataservice.engine import same_host
from dataservice.engine.core import Engine, Session
from dataservice.engine.recipe import StreamRequest
from dataservice.server.bodies import Intake

_LIFE_SECONDS, _OUTSTANDING = 30, 4096


class Tickets:
    def __init__(self, engine: Engine, intake: Intake, start: Callable[[StreamRequest, str], Session]) -> None:
        self._engine, self._intake, self._start = engine, intake, start
        self._issued: dict[str, float] = {}
        self.socket = f"dataservice-{secrets.token_hex(16)}" if sys.platform == "linux" else None
        """The name in Linux's abstract namespace, which leaves no file behind."""

    def issue(self) -> str:
        if len(self._issued) >= _OUTSTANDING:
            del self._issued[next(iter(self._issued))]
        ticket = secrets.token_hex(16)
        self._issued[ticket] = time.monotonic() + _LIFE_SECONDS
        return ticket

    def _admit(self, ticket: bytes) -> bool:
        return self._issued.pop(ticket.decode(errors="replace"), 0) > time.monotonic()

    async def _begin(self, request: bytes) -> Session:
        return self._start(await self._intake.parse(StreamRequest, request), "shared")

    async def _serve(self, sock: socket.socket) -> None:
        with self._intake.claim() as count:
            await same_host.serve(self._engine, sock, self._admit, self._begin, count)

    async def listen(self) -> None:
        if self.socket is None:
            return
        loop, serving = asyncio.get_running_loop(), set()
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind("\0" + self.socket)
            listener.listen(2048)
            listener.setblocking(False)
            while True:
                try:
                    sock, _ = await loop.sock_accept(listener)
                except OSError:  # Out of descriptors, for now.
                    await asyncio.sleep(0.1)
                    continue
                task = asyncio.create_task(self._serve(sock))
                serving.add(task)
                task.add_done_callback(serving.discard)
