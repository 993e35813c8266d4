"""The same-host transport: frames are copied once, out of the server's memory, and acknowledged."""

import contextlib
import os
import socket
from typing import Any, Self

import numpy as np

from ..arena import NOTE, SERIAL, STRIDE, TICKET_BYTES, Arena
from ..endpoint import Endpoint
from ..errors import ProtocolError
from ..wire import MAX_HEADER_BYTES, Bytes, to_json
from .base import ChunkConnection
from .http import ask, send_report


class NotLocal(Exception):
    """The server runs on another host, or in another network namespace."""


class SharedConnection(ChunkConnection):
    transport = "shared"

    def __init__(self, sock: socket.socket, ticket: str, request: dict[str, Any], silence: float | None) -> None:
        self.sock = sock
        self._server: Endpoint | None = None
        self._slot, self._serial = self._rest, 0
        try:
            sock.settimeout(silence)
            sock.sendall(f"{ticket:{TICKET_BYTES}}\n{to_json(request)}\n".encode())
            fds = socket.recv_fds(sock, 1, 1)[1]
            if not fds:
                raise ConnectionError("the server closed the connection")
        except BaseException:
            sock.close()
            raise
        os.set_inheritable(fds[0], False)
        self._arena = Arena(fds[0], writable=False)
        self._notes = sock.makefile("rb")

    @classmethod
    def to(cls, server: Endpoint, request: dict[str, Any], silence: float) -> Self:
        # The socket gets a single-use ticket, never the token: on another host, anybody may own that name.
        offer = ask(server, "/stream/ticket", {}, silence)
        if not isinstance(offer, dict) or not str(offer.get("socket")).startswith("dataservice-"):
            raise NotLocal
        sock = socket.socket(socket.AF_UNIX)
        try:
            sock.connect("\0" + offer["socket"])
        except OSError as error:
            sock.close()
            ask(server, "/stream/ticket", {}, silence)  # Fails, for a retry, if the server has only just died.
            raise NotLocal from error
        connection = cls(sock, str(offer.get("ticket")), request, silence)
        connection._server = server
        return connection

    def _exactly(self, size: int) -> bytes:
        data = self._notes.read(size)
        if len(data) < size:
            raise ConnectionError("the server closed the connection")
        return data

    def next_chunk(self) -> Bytes:
        offset, size, self._serial = NOTE.unpack(self._exactly(NOTE.size))
        number, start = divmod(offset, STRIDE)
        if not size or start + size > (STRIDE if self._serial else MAX_HEADER_BYTES):
            raise ProtocolError(f"the server announced {size} bytes at {offset}")
        if not self._serial:
            return np.frombuffer(self._exactly(size), np.uint8)
        self._slot = self._arena.slot(number, start + size)
        return self._slot[start : start + size]

    def copied(self, *, exhausted: bool) -> None:
        if not self._serial:
            return
        if SERIAL.unpack_from(self._slot.data)[0] != self._serial:
            raise ConnectionError("the server took back a batch that had waited too long")
        if exhausted:
            with contextlib.suppress(OSError):  # The copy is good; the next read will tell if the server has gone.
                self.sock.send(b"\1")

    def report(self, stream: str, seconds: dict[str, float]) -> None:
        if self._server:
            send_report(self._server, stream, seconds)

    def close(self) -> None:
        super().close()
        self._notes.close()
        os.close(self._arena.fd)
        del self._arena, self._slot  # Unmaps.
        self._rest = np.empty(0, np.uint8)
