"""Reads request bodies within the stated limits, and keeps large ones off the event loop."""

import asyncio
import contextlib
import functools
import json
import re
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, Self, TypeVar

import numpy as np
from fastapi import Request, Response
from fastapi.routing import APIRoute
from pydantic import BaseModel

from dataservice import limits
from dataservice.config.specs import Component, parse
from dataservice.engine.child import in_child
from dataservice.hashing import digest
from dataservice_client.errors import ConfigError, Unavailable

M = TypeVar("M", bound=BaseModel)

_STRING = re.compile(rb'"[^"\\]*+(?:\\.[^"\\]*+)*+(?:"|\\?\Z)', re.DOTALL)
_OTHER = bytes(set(range(256)) - set(b"[]{}"))
_SMALL, _LARGE_ARGS = 128 << 10, 256 << 10


def parse_json(body: bytes, *, spec: bool = False) -> Any:
    """Parse JSON as Python does, NaN and big integers included, after checking its depth, and a `spec`'s counts."""
    structure = _STRING.sub(b"", body)
    brackets = np.frombuffer(structure.translate(None, _OTHER), np.uint8)
    if spec:
        limits.check("the number of JSON lists and objects", len(brackets) // 2, limits.JSON_CONTAINERS)
        limits.check("the number of JSON values", structure.count(b","), limits.JSON_VALUES)
    steps = (brackets & 2).view(np.int8) - 1  # That bit is set in both opening brackets and in neither closing one.
    limits.check("the JSON depth", int(steps.cumsum(dtype=np.int32).max(initial=0)), limits.JSON_DEPTH)
    try:
        return json.loads(body)
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"the body is not JSON: {error}") from None


class _Sealed(str):
    """Stands in the server for a component's large arguments, as their digest. Unpickled in a worker, it is them."""

    text: bytes

    @classmethod
    def of(cls, name: str, text: bytes) -> Self:
        sealed = cls(name)
        sealed.text = text
        return sealed

    def __reduce__(self) -> tuple[Any, ...]:
        return json.loads, (self.text,)


class _ToBeSealed:
    def __init__(self, text: bytes) -> None:
        self._text = text

    def __reduce__(self) -> tuple[Any, ...]:
        return _Sealed.of, (digest(self._text), self._text)


def _seal(value: Any) -> Any:
    if isinstance(value, Component):
        text = json.dumps(value.args, separators=(",", ":")).encode()
        return value.model_copy(update={"args": _ToBeSealed(text)}) if len(text) > _LARGE_ARGS else value
    if isinstance(value, BaseModel):
        return value.model_copy(update={name: _seal(getattr(value, name)) for name in value.model_fields_set})
    return [_seal(item) for item in value] if isinstance(value, list) else value


def _parse_spec(model: type[M], body: bytes, *, seal: bool) -> M:
    parsed = parse(model, parse_json(body, spec=True))
    return _seal(parsed) if seal else parsed


class Intake:
    """Bounds the memory that requests hold together, and the time that they take from the event loop."""

    def __init__(self, capacity: int) -> None:
        self._capacity, self._held = capacity, 0
        self._parsers = asyncio.Semaphore(2)

    @contextlib.contextmanager
    def claim(self) -> Iterator[Callable[[int], None]]:
        """Yield a function that counts one request's bytes. A small request, or a lone one, is never refused."""
        own = 0

        def count(size: int) -> None:
            nonlocal own
            full = self._held + size > self._capacity and self._held - own > self._capacity // 8
            if full and size and own + size > _SMALL:
                # Let go at once, or requests that arrive together would all refuse one another.
                self._held, own = self._held - own, 0
                raise Unavailable(f"the server holds its limit of {self._capacity} bytes of requests", retry_after=1)
            own += size
            self._held += size

        try:
            yield count
        finally:
            self._held -= own

    async def parse(self, model: type[M], body: bytes, *, seal: bool = True) -> M:
        """With `seal`, large arguments are for workers' eyes only: millions of objects would hold the GIL here."""
        limits.check("the JSON body size", len(body), limits.JSON_BODY_BYTES)
        if len(body) <= _SMALL:
            return _parse_spec(model, body, seal=False)
        async with self._parsers:
            work = functools.partial(_parse_spec, model, body, seal=seal)
            return await in_child(work, "parsing the request", lambda _: None)


class JsonRoute(APIRoute):
    """Has `Intake` parse the body, whatever its content type: `curl -d` sends a form's."""

    def get_route_handler(self) -> Callable[[Request], Awaitable[Response]]:  # type: ignore[override]
        handle = super().get_route_handler()

        async def checked(request: Request) -> Response:
            if self.body_field and (body := await request.body()):
                model: Any = self.body_field.field_info.annotation
                # What is registered must be stored and shown, so it stays as it is.
                request._json = await request.app.state.service.intake.parse(model, body, seal=request.method != "PUT")
                headers = [pair for pair in request.scope["headers"] if pair[0] != b"content-type"]
                request.scope["headers"] = [*headers, (b"content-type", b"application/json")]
                vars(request).pop("_headers", None)
            return await handle(request)

        return checked
