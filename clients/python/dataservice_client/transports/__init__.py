"""The ways to reach a server. Each gives the same bytes."""

import sys
from typing import Any

from ..endpoint import Endpoint
from ..errors import ConfigError
from .base import Connection
from .http import HttpConnection
from .shared import NotLocal, SharedConnection

TRANSPORTS = ("auto", "http", "websocket", "shared")


def connect(server: Endpoint, transport: str, request: dict[str, Any]) -> Connection:
    """Open a stream. A peer that says nothing for several of the request's heartbeats counts as gone."""
    silence = 5 * request["heartbeat"]
    if transport == "websocket" or (transport == "auto" and server.parts.scheme in ("ws", "wss")):
        from .websocket import WebsocketConnection

        return WebsocketConnection(server, request, silence)
    if transport == "shared" or (transport == "auto" and sys.platform == "linux"):
        try:
            return SharedConnection.to(server, request, silence)
        except NotLocal as error:
            if transport == "shared":
                raise ConfigError(f"{server} shares no memory with this host; use transport='http'") from error
    return HttpConnection(server, request, silence)
