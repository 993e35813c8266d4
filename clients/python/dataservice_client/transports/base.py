"""What the client needs of a transport, and the parsing that all of them share."""

import contextlib
import socket
from collections.abc import Callable
from typing import Any

import numpy as np

from .. import frames, wire
from ..buffers import Buffers
from ..frames import Frame
from ..wire import Bytes


class Connection:
    """An open stream. A cut or a silence is an `OSError`, never an end."""

    transport: str

    def read_frame(self, buffers: Buffers) -> Frame:
        raise NotImplementedError

    def interrupt(self) -> None:
        """Make a read on another thread fail now."""

    def close(self) -> None:
        """Free what the connection holds. Only the reading thread calls this."""

    def report(self, stream: str, seconds: dict[str, float]) -> None:
        """Tell the server how the trainer spends its time, for the stream's verdict."""


Dial = Callable[[dict[str, Any]], Connection]


class ByteConnection(Connection):
    """Parses frames from a socket's bytes, each straight into the memory that the user gets."""

    sock: socket.socket
    objects = False

    def read_into(self, out: Bytes) -> None:
        raise NotImplementedError

    def read(self, size: int) -> bytes:
        out = np.empty(size, np.uint8)
        self.read_into(out)
        return out.tobytes()

    def read_frame(self, buffers: Buffers) -> Frame:
        header = wire.read_header(self.read)
        payload = buffers.take(header.size, header.last)
        self.read_into(payload)
        frame = frames.parse(header.tensors(payload), header.metadata, self.objects)
        frame.size = header.size
        return frame

    def interrupt(self) -> None:
        with contextlib.suppress(OSError):
            socket.socket.shutdown(self.sock, socket.SHUT_RDWR)

    def close(self) -> None:
        self.interrupt()  # A forked child may hold the socket too.
        self.sock.close()


class ChunkConnection(ByteConnection):
    """For transports that hand over the stream in pieces of their own choosing."""

    _rest: Bytes = np.empty(0, np.uint8)

    def next_chunk(self) -> Bytes:
        raise NotImplementedError

    def copied(self, *, exhausted: bool) -> None:
        """Called after each copy out of the current chunk."""

    def read_into(self, out: Bytes) -> None:
        while len(out):
            if not len(self._rest):
                self._rest = self.next_chunk()
            count = min(len(out), len(self._rest))
            if count < 1 << 16:
                out.data[:count] = self._rest.data[:count]  # Keeps the GIL, which is slow to win back.
            else:
                out[:count] = self._rest[:count]
            out, self._rest = out[count:], self._rest[count:]
            self.copied(exhausted=not len(self._rest))
