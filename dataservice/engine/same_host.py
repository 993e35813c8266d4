"""The server's side of the same-host transport: says where frames lie, and waits for each to be copied."""

import asyncio
import contextlib
import socket
from collections import deque
from collections.abc import Callable

from dataservice import limits
from dataservice.engine.core import Engine, Session
from dataservice.engine.stream import Lease
from dataservice_client import frames
from dataservice_client.arena import NOTE, STRIDE, TICKET_BYTES
from dataservice_client.errors import DataServiceError

_UNACKNOWLEDGED = 2


def _inline(data: bytes) -> bytes:
    return NOTE.pack(0, len(data), 0) + data


async def serve(
    engine: Engine, sock: socket.socket, admit: Callable[[bytes], bool], begin: Callable[[bytes], Session]
) -> None:
    """Serve one connection, which sends a ticket and then a request, each on a line."""
    reader, writer = await asyncio.open_unix_connection(sock=sock, limit=limits.JSON_BODY_BYTES)
    try:
        with contextlib.suppress(OSError, ValueError, EOFError):
            async with asyncio.timeout(10):
                if not admit((await reader.readexactly(TICKET_BYTES + 1))[:-1]):
                    return
                request = await reader.readline()
            socket.send_fds(sock, [b"\0"], [engine.slots.read_only])
            try:
                session = begin(request)
            except DataServiceError as error:
                writer.write(_inline(frames.notice("error", error.to_json())))
                await reader.read()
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
                if isinstance(chunk, bytes):
                    writer.write(_inline(chunk))
                    await writer.drain()
                    continue
                (start, end), slot = chunk.extent, chunk.task.slot
                sent.append(chunk)
                writer.write(NOTE.pack(slot.number * STRIDE + start, end - start, slot.serial))
                await room.acquire()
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
