"""Opens a stream on the servers that a client was given."""

from typing import Any

from .endpoint import Endpoint
from .transports import connect
from .transports.base import Connection


class Servers:
    def __init__(self, endpoints: list[Endpoint], transport: str) -> None:
        self._endpoints, self._transport = endpoints, transport

    def __str__(self) -> str:
        return ", ".join(map(str, self._endpoints))

    def __call__(self, request: dict[str, Any]) -> Connection:
        return connect(self._endpoints[0], self._transport, request)
