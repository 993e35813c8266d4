"""The HTTP transport: one POST, read into final buffers in as few calls as possible."""

import contextlib
import http.client
import io
import json
import socket
import ssl
import struct
import threading
import time
from typing import Any

from ..endpoint import Endpoint, refusal
from ..errors import ConfigError, DataServiceError, ProtocolError
from ..wire import Bytes, to_json
from .base import ByteConnection

_BUFFER = 256 << 10
_SPILL = 4096


class _Reader(io.BufferedIOBase):
    """A plain socket, read with one system call for each large frame.

    Beside a busy thread, every call costs 5 ms to win the GIL back. So one call waits for the whole of a payload and
    for the start of the next frame, and gives up on the latter after 10 ms.
    """

    def __init__(self, sock: socket.socket, silence: float) -> None:
        self._sock, self._silence = sock, silence
        self._buffer = memoryview(bytearray(_BUFFER))
        self._held = self._buffer[:0]
        sock.settimeout(None)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", 0, 10_000))

    def _receive(self, buffers: list[memoryview], flags: int) -> int:
        waited = 0.0
        while True:
            began = time.monotonic()
            try:
                count = self._sock.recvmsg_into(buffers, 0, flags)[0]
            except BlockingIOError:
                waited += min(time.monotonic() - began, 0.05)  # Waiting for the GIL is not the server's silence.
                if waited > self._silence:
                    raise TimeoutError("the server went silent") from None
            else:
                if not count:
                    raise ConnectionError("the server closed the connection")
                return count

    def readinto(self, buffer: Any) -> int:
        rest = memoryview(buffer)
        size = len(rest)
        while rest:
            if self._held:
                count = min(len(rest), len(self._held))
                rest[:count], self._held = self._held[:count], self._held[count:]
                rest = rest[count:]
            elif len(rest) < _BUFFER:
                self._held = self._buffer[: self._receive([self._buffer], 0)]
            else:
                count = self._receive([rest, self._buffer[:_SPILL]], socket.MSG_WAITALL)
                self._held, rest = self._buffer[: max(0, count - len(rest))], rest[count:]
        return size

    def read(self, size: int | None = -1) -> bytes:
        data = bytearray(size or 0)
        self.readinto(data)
        return bytes(data)

    def peek(self, size: int = 0) -> bytes:
        return bytes(self._held[:256])

    def makefile(self, mode: str) -> "_Reader":
        return self


def post(server: Endpoint, path: str, body: Any, silence: float) -> tuple[socket.socket, http.client.HTTPResponse]:
    """Send JSON, and return the socket and a successful reply whose body is still unread."""
    with contextlib.ExitStack() as cleanup:
        sock = cleanup.enter_context(server.connect(silence))
        try:
            if server.secure:
                sock = cleanup.enter_context(server.tls().wrap_socket(sock, server_hostname=server.host))
            sender = http.client.HTTPConnection(server.host, server.port)
            sender.sock = sock
            headers = {"Content-Type": "application/json", **server.headers}
            sender.request("POST", server.parts.path + path, to_json(body).encode(), headers)
            reply = http.client.HTTPResponse(sock if server.secure else _Reader(sock, silence))  # type: ignore[arg-type]
            reply.begin()
            if reply.status >= 300:
                raise refusal(reply.status, reply.read(1 << 20) if reply.length or reply.chunked else b"", server)
        except ssl.SSLCertVerificationError as error:
            raise ConfigError(f"cannot trust {server}: {error.verify_message}; `ca_file` names a private CA") from error
        except http.client.HTTPException as error:
            raise ConnectionError(f"a broken HTTP reply: {error!r}") from error
        cleanup.pop_all()
    return sock, reply


def ask(server: Endpoint, path: str, body: Any, silence: float) -> Any:
    sock, reply = post(server, path, body, silence)
    with sock, reply:
        try:
            return json.loads(reply.read(1 << 20))
        except http.client.HTTPException as error:
            raise ConnectionError(f"a broken HTTP reply: {error!r}") from error
        except ValueError as error:
            if reply.length:
                raise ConnectionError("the server closed the connection") from error
            raise ProtocolError(f"{server} is not a dataservice server") from error


def send_report(server: Endpoint, stream: str, seconds: dict[str, float]) -> None:
    def send() -> None:
        with contextlib.suppress(OSError, DataServiceError):  # Only the server's web page would miss it.
            ask(server, "/streams/report", {"stream": stream, **seconds}, 5)

    threading.Thread(target=send, name="dataservice-report", daemon=True).start()


class HttpConnection(ByteConnection):
    transport = "http"

    def __init__(self, server: Endpoint, request: dict[str, Any], silence: float) -> None:
        self._server = server
        self.sock, self._reply = post(server, "/stream", request, silence)

    def read_into(self, out: Bytes) -> None:
        try:
            if len(out) and self._reply.readinto(out.data) < len(out):
                raise ConnectionError("the server closed the connection")
        except http.client.HTTPException as error:
            raise ConnectionError(f"a broken HTTP stream: {error!r}") from error

    def report(self, stream: str, seconds: dict[str, float]) -> None:
        send_report(self._server, stream, seconds)

    def close(self) -> None:
        super().close()
        self._reply.close()
