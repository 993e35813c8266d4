"""POST /slice_scatter."""

import asyncio
import re
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated

from fastapi import APIRouter, Depends, Request, Response
from fastapi.responses import StreamingResponse
from starlette.requests import ClientDisconnect

from dataservice import limits
from dataservice.server import scatter_job, scatter_schema
from dataservice_client import wire
from dataservice_client.errors import ProtocolError, Unavailable

router = APIRouter()

_JSON = "application/json"
_BINARY = (wire.MEDIA_TYPE, "application/octet-stream")
_PIECE = 1 << 20
_HELD_BYTES = 2 * limits.BINARY_BODY_BYTES  # Of all requests together.
_bodies: dict[int, bytearray] = {}
# Large requests queue for threads of their own, so that they hold up neither small ones nor other routes.
_large = ThreadPoolExecutor(2, "slice_scatter")


def _media_type(request: Request) -> str:
    declared = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    return declared if declared in _BINARY else _JSON


def _reply_type(request: Request) -> str:
    """Return the format that `Accept` likes best, and the request's own among equals."""
    own = _media_type(request)
    liked = {own: 0.0}
    for entry in request.headers.get("accept", "").lower().split(","):
        name, _, options = entry.partition(";")
        if (name := name.strip()) in (_JSON, *_BINARY):
            quality = re.search(r"q=([01](?:\.\d*)?)", options)
            liked[name] = float(quality[1]) if quality else 1.0
    return max(liked, key=liked.__getitem__)


async def _body(request: Request) -> AsyncIterator[bytearray]:
    """Receive the body into memory that the result can be written to, and count it until the reply is sent."""
    limit = limits.JSON_BODY_BYTES if _media_type(request) == _JSON else limits.BINARY_BODY_BYTES
    body = bytearray()
    _bodies[id(body)] = body
    try:
        async for chunk in request.stream():
            limits.check("the body size", len(body) + len(chunk), limit)
            if len(body) > _PIECE and sum(map(len, _bodies.values())) > _HELD_BYTES:
                raise Unavailable(f"slice_scatter already holds {_HELD_BYTES} bytes of requests; try again shortly")
            body += chunk
        yield body
    except ClientDisconnect:
        raise ProtocolError("the body was cut short") from None
    finally:
        del _bodies[id(body)]


async def _pieces(reply: scatter_job.Reply) -> AsyncIterator[bytes]:
    for part in reply:
        for start in range(0, len(part), _PIECE):
            yield bytes(part[start : start + _PIECE])
            await asyncio.sleep(0)  # Sending need not suspend, and other streams want their turn.


@router.post("/slice_scatter", tags=["operations"], response_class=Response, openapi_extra=scatter_schema.OPERATION)
async def slice_scatter(request: Request, body: Annotated[bytearray, Depends(_body)]) -> Response:
    """Return `x` with one strided region replaced by `value`, as NumPy's slice assignment would.

    Takes Paddle's `{x, value, axes, starts, ends, strides}` or torch's `{input, src, dim, start, end, step}`, as JSON
    or as a safetensors file. A file holds the two arrays; the other arguments are query parameters, or JSON strings
    in its metadata. The reply follows `Accept`, or else the request; as safetensors, it holds the tensor `out`.
    """
    reply_type = _reply_type(request)
    job = scatter_job.Job(_media_type(request) != _JSON, reply_type != _JSON, request.query_params.multi_items())
    threads = _large if len(body) > _PIECE // 4 else None
    reply = await asyncio.get_running_loop().run_in_executor(threads, scatter_job.run, job, body)
    size = sum(map(len, reply))
    if size <= _PIECE:
        return Response(b"".join(reply), media_type=reply_type)
    return StreamingResponse(_pieces(reply), headers={"Content-Length": str(size)}, media_type=reply_type)
