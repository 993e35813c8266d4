"""Reads request bodies within the stated limits."""

import json
import re
from collections.abc import Awaitable, Callable
from typing import Any

import numpy as np
from fastapi import Request, Response
from fastapi.routing import APIRoute
from starlette.concurrency import run_in_threadpool

from dataservice import limits
from dataservice_client.errors import ConfigError

_STRING = re.compile(rb'"[^"\\]*+(?:\\.[^"\\]*+)*+(?:"|\\?\Z)', re.DOTALL)
_OTHER = bytes(set(range(256)) - set(b"[]{}"))


def parse_json(body: bytes) -> Any:
    """Parse JSON as Python does, NaN and big integers included, after checking its depth."""
    brackets = np.frombuffer(_STRING.sub(b"", body).translate(None, _OTHER), np.uint8)
    steps = (brackets & 2).view(np.int8) - 1  # That bit is set in both opening brackets and in neither closing one.
    limits.check("the JSON depth", int(steps.cumsum(dtype=np.int32).max(initial=0)), limits.JSON_DEPTH)
    try:
        return json.loads(body)
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"the body is not JSON: {error}") from None


async def read_json(request: Request) -> Any:
    body = await request.body()
    limits.check("the JSON body size", len(body), limits.JSON_BODY_BYTES)
    return await run_in_threadpool(parse_json, body) if len(body) > 1 << 16 else parse_json(body)


class JsonRoute(APIRoute):
    """Gives FastAPI the body as `read_json` reads it, whatever its content type: `curl -d` sends a form's."""

    def get_route_handler(self) -> Callable[[Request], Awaitable[Response]]:  # type: ignore[override]
        handle = super().get_route_handler()

        async def checked(request: Request) -> Response:
            if self.body_field and await request.body():
                request._json = await read_json(request)
                headers = [pair for pair in request.scope["headers"] if pair[0] != b"content-type"]
                request.scope["headers"] = [*headers, (b"content-type", b"application/json")]
                vars(request).pop("_headers", None)
            return await handle(request)

        return checked
