"""The server's side of the same-host transport: says where frames lie, and waits for each to be copied."""

import asyncio
import contextlib
import socket
from collections import deque
from collections.abc import Awaitable, Callable

from dataservice import limits
from dataservice.engine.core import Engine, Session, error_frame
from dataservice.engine.stream import Lease
from dataservice_client.arena import NOTE, STRIDE, TICKET_BYTES
from dataservice_client.errors import DataServiceError

_UNACKNOWLEDGED = 2
_SILENCE_SECONDS = 10


def _inline(data: bytes) -> bytes:
    return NOTE.pack(0, len(data), 0) + data


async def _request(reader: asyncio.StreamReader, count: Callable[[int], None]) -> bytes:
    request = bytearray()
    while not request.endswith(b"\n"):
        if not (part := await asyncio.wait_for(reader.read(1 << 20), _SILENCE_SECONDS)):
            raise EOFError
        limits.check("the body size", len(request) + len(part), limits.JSON_BODY_BYTES)
        count(len(part))
        request += part
    return bytes(request)


async def serve(
    engine: Engine,
    sock: socket.socket,
    admit: Callable[[bytes], bool],
    begin: Callable[[bytes], Session | Awaitable[Session]],
    count: Callable[[int], None] = lambda _: None,
) -> None:
    """Serve one connection, which sends a ticket and then a request, each on a line. `count` may refuse its bytes."""
    reader, writer = await asyncio.open_unix_connection(sock=sock)
    try:
        with contextlib.suppress(OSError, ValueError, EOFError):
            if not admit((await asyncio.wait_for(reader.readexactly(TICKET_BYTES + 1), _SILENCE_SECONDS))[:-1]):
                return
            socket.send_fds(sock, [b"\0"], [engine.slots.read_only])
            try:
                begun = begin(await _request(reader, count))
                session = begun if isinstance(begun, Session) else await begun
            except DataServiceError as error:
                if not writer.is_closing():
                    writer.write(_inline(error_frame(error)))
                while await asyncio.wait_for(reader.read(1 << 20), _SILENCE_SECONDS):
                    pass  # The client reads only once it has sent everything.
                return
            with session:
                session.hang_up = writer.transport.abort
                await _exchange(session, reader, writer)
    finally:
        writer.transport.abort()


async def _exchange(session: Session, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    sent: deque[Lease] = deque()
    room = asyncio.Semaphore(_UNACKNOWLEDGED - 1)

    async def send() -> None:
        async with contextlib.aclosing(session.chunks()) as chunks:
            async for chunk in chunks:
                if writer.is_closing():  # uvloop refuses to write once the client has gone.
                    return
                if isinstance(chunk, bytes):
                    writer.write(_inline(chunk))
                    await writer.drain()
                    continue
                (start, end), slot = chunk.extent, chunk.task.slot
                sent.append(chunk)
                writer.write(NOTE.pack(slot.number * STRIDE + start, end - start, slot.serial))
                await room.acquire()
        if not writer.is_closing():
            writer.write_eof()

    def check(done: asyncio.Task[None]) -> None:
        if not done.cancelled() and (error := done.exception()):
            writer.transport.abort()
            if not isinstance(error, OSError):
                raise error

    sending = asyncio.create_task(send())
    sending.add_done_callback(check)
    try:
        while acknowledged := await reader.read(64):
            for _ in range(min(len(acknowledged), len(sent))):
                session.release(sent.popleft())
                room.release()
    finally:
        sending.cancel()
