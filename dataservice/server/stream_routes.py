"""Routes that stream frames: over HTTP, over a websocket, and the ticket for shared memory."""

import asyncio
import contextlib
import functools
import weakref
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

from fastapi import APIRouter, Response, WebSocket, WebSocketDisconnect
from starlette.types import Receive, Scope, Send

from dataservice.engine.core import Engine, Session, error_frame
from dataservice.engine.recipe import StreamRequest
from dataservice.engine.stream import Lease
from dataservice.server.access import error_response
from dataservice.server.bodies import JsonRoute
from dataservice.server.connections import LINK
from dataservice.server.replies import BINARY, Ticket
from dataservice.server.service import Served, Service
from dataservice_client import wire
from dataservice_client.errors import DataServiceError

router = APIRouter(route_class=JsonRoute, tags=["streams"])

_PIECE = 1 << 20
_ENDLESS = str((1 << 53) - 1).encode()


async def until_disconnect(work: Coroutine[Any, Any, None], receive: Receive) -> None:
    """Do `work`, but stop when the client goes: uvicorn's `send` would go on returning as if all were well."""

    async def listen() -> None:
        while not (await receive())["type"].endswith(".disconnect"):
            pass

    working, listening = asyncio.create_task(work), asyncio.create_task(listen())
    try:
        await asyncio.wait([working, listening], return_when=asyncio.FIRST_COMPLETED)
        if working.done():
            working.result()
    finally:
        working.cancel()
        listening.cancel()


async def _send_pieces(data: memoryview, send: Callable[[bytes], Awaitable[None]]) -> None:
    for start in range(0, len(data), _PIECE):
        await send(bytes(data[start : start + _PIECE]))
        await asyncio.sleep(0)


async def _send_copies(engine: Engine, session: Session, send: Callable[[bytes], Awaitable[None]]) -> None:
    async with contextlib.aclosing(session.chunks()) as chunks:
        async for chunk in chunks:
            await _send_pieces(engine.view(chunk).data if isinstance(chunk, Lease) else memoryview(chunk), send)
            if isinstance(chunk, Lease):
                session.release(chunk)


class _StreamResponse(Response):
    media_type = wire.MEDIA_TYPE

    def __init__(self, engine: Engine, session: Session) -> None:
        super().__init__()
        self._engine, self._session = engine, session

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._session as session:
            session.hang_up, session.backlog = scope[LINK].hang_up, scope[LINK].backlog
            await until_disconnect(self._respond(scope, receive, send), receive)

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        session = self._session
        try:
            await session.opened()
        except DataServiceError as error:
            await error_response(error)(scope, receive, send)
            return

        async def write(data: Any) -> None:
            await send({"type": "http.response.body", "body": data, "more_body": True})

        endless = session.request.epochs is None
        headers = [(b"content-type", wire.MEDIA_TYPE.encode()), (b"x-accel-buffering", b"no")]
        # A stream with no end declares a length that it never reaches. Without chunk framing, the server sends
        # straight from the slot, and the client reads a whole batch in one call.
        headers += [(b"content-length", _ENDLESS)] if endless else []
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        if not endless:
            await _send_copies(self._engine, session, write)
            await send({"type": "http.response.body", "body": b""})
            return
        async with contextlib.aclosing(session.chunks()) as chunks:
            async for chunk in chunks:
                await write(self._lend(chunk) if isinstance(chunk, Lease) else chunk)
                await asyncio.sleep(0)
        scope[LINK].hang_up(flush=True)
        await asyncio.Future()  # Until uvicorn reports the disconnect.

    def _lend(self, lease: Lease) -> memoryview:
        """The event loop reads the slot after `send` has returned, so the slot is held until it drops the view."""
        view, stream = self._engine.view(lease), self._session.stream
        assert stream
        lease.lent = True
        release = functools.partial(asyncio.get_running_loop().call_soon_threadsafe, stream.release, lease)
        weakref.finalize(view, _unless_closed, release).atexit = False
        return view.data


class StepResponse(_StreamResponse):
    """One step's frame, sent from its slot, so that it counts against the budget until the client has it."""

    def __init__(self, service: Service, request: StreamRequest, step: int) -> None:
        super().__init__(service.engine, service.session(request, "batch"))
        self._session.step = step

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await self._session.opened()
            assert self._session.stream
            async with contextlib.aclosing(self._session.stream.chunks()) as chunks:  # type: ignore[type-var]
                while not isinstance(lease := await anext(chunks), Lease):
                    pass
        except DataServiceError as error:
            await error_response(error)(scope, receive, send)
            return
        data = self._engine.view(lease).data
        headers = [(b"content-type", wire.MEDIA_TYPE.encode()), (b"content-length", b"%d" % len(data))]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await _send_pieces(data, lambda piece: send({"type": "http.response.body", "body": piece, "more_body": True}))
        await send({"type": "http.response.body", "body": b""})


def _unless_closed(release: Callable[[], object]) -> None:
    with contextlib.suppress(RuntimeError):
        release()


@router.post("/stream", response_class=Response, responses={200: {"content": BINARY}})
async def stream(request: StreamRequest, service: Served) -> Response:
    """Frames end to end: `open`, then each epoch's batches and its `end`. A failure is an `error` frame."""
    return _StreamResponse(service.engine, service.session(request, "http"))


@router.websocket("/stream")
async def stream_over_websocket(socket: WebSocket, service: Served) -> None:
    await socket.accept()
    # After its own time-out, uvicorn raises RuntimeError for a socket that has gone.
    with contextlib.suppress(WebSocketDisconnect, RuntimeError, TimeoutError):
        message = await asyncio.wait_for(socket.receive(), 60)
        try:
            request = await service.intake.parse(
                StreamRequest, message.get("bytes") or (message.get("text") or "").encode()
            )
        except DataServiceError as error:
            await socket.send_bytes(error_frame(error))
        else:
            with service.session(request, "websocket") as session:
                session.hang_up, session.backlog = socket.scope[LINK].hang_up, socket.scope[LINK].backlog
                await until_disconnect(_send_copies(service.engine, session, socket.send_bytes), socket.receive)
        await socket.close()


@router.post("/stream/ticket")
async def same_host_ticket(service: Served) -> Ticket:
    """Where a client on this host finds the shared-memory transport, and a ticket for one connection to it."""
    return Ticket(socket=service.tickets.socket, ticket=service.tickets.issue())
