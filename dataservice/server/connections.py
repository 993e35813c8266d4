"""What ASGI cannot say of a connection: how to cut it, whether it moves, and limits that come before a request."""

import asyncio
import contextlib
import fcntl
import sys
import termios
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol
from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol

from dataservice import limits
from dataservice.server.bodies import Intake
from dataservice_client.errors import Unavailable

LINK = "dataservice.link"
"""The key of a request's `Link` in its scope."""
_HEADER_SECONDS, _FLUSH_SECONDS, _POLL_SECONDS = 20, 2, 0.05


class Link:
    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport = transport

    def hang_up(self, *, flush: bool = False) -> None:
        # ASGI cannot end a reply to a client that has stopped reading: closing would wait for it for ever.
        if flush:
            self._close_when_sent(-1, 0)
        else:
            asyncio.get_running_loop().call_soon(self._transport.abort)

    def _close_when_sent(self, before: int, still: float) -> None:
        """The last frame says why the stream ended, so a slow link gets it. A paused client asks again later."""
        if self._transport.is_closing():
            return
        backlog = self.backlog()
        if not self._transport.get_write_buffer_size():
            self._transport.close()  # No sooner: uvloop cannot abort a transport that is closing.
        elif still > _FLUSH_SECONDS:
            self._transport.abort()
        else:
            still = still + _POLL_SECONDS if backlog == before else 0
            asyncio.get_running_loop().call_later(_POLL_SECONDS, self._close_when_sent, backlog, still)

    def backlog(self) -> int:
        """Count the bytes that wait in this process and in the kernel."""
        count = 0
        with contextlib.suppress(OSError, ValueError, AttributeError, RuntimeError):  # It may have closed.
            count = self._transport.get_write_buffer_size()
            queued = fcntl.ioctl(self._transport.get_extra_info("socket").fileno(), termios.TIOCOUTQ, bytes(4))
            count += int.from_bytes(queued, sys.byteorder)
        return count


class Http(HttpToolsProtocol):
    """uvicorn would take headers of any size, for any time, from a peer that has shown no token."""

    _header_bytes: int | None = 0
    _alarm: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._expect_headers(True)

    def connection_lost(self, exc: Exception | None) -> None:
        self._expect_headers(False)
        super().connection_lost(exc)

    def _expect_headers(self, expected: bool) -> None:
        if self._alarm:
            self._alarm.cancel()
        self._alarm = self.loop.call_later(_HEADER_SECONDS, self.transport.abort) if expected else None
        self._header_bytes = 0 if expected else None

    def data_received(self, data: bytes | memoryview) -> None:
        super().data_received(data)
        if self._header_bytes is not None and not self.transport.is_closing():
            self._header_bytes += len(data)
            if self._header_bytes > limits.HEADER_BYTES:
                self.send_400_response(f"The headers are larger than the limit of {limits.HEADER_BYTES} bytes.")

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._expect_headers(True)
        self.scope[LINK] = Link(self.transport)  # type: ignore[literal-required]

    def on_headers_complete(self) -> None:
        self._expect_headers(False)
        super().on_headers_complete()


def websocket_protocol(intake: Intake) -> type[asyncio.Protocol]:
    class Websocket(WebSocketsSansIOProtocol):
        """Counts a request as it arrives: the route sees it only when it is whole."""

        def __init__(self, *args: Any, **keywords: Any) -> None:
            super().__init__(*args, **keywords)
            self._exits = contextlib.ExitStack()
            self._count = self._exits.enter_context(intake.claim())

        def data_received(self, data: bytes) -> None:
            try:
                self._count(len(data))
            except Unavailable:
                self.transport.abort()
            else:
                super().data_received(data)

        def connection_lost(self, exc: Exception | None) -> None:
            self._exits.close()
            super().connection_lost(exc)

        async def run_asgi(self) -> None:
            self.scope[LINK] = Link(self.transport)  # type: ignore[literal-required]
            await super().run_asgi()

    return Websocket
