"""The websocket transport: the request as one text message, then the stream's bytes in binary messages."""

import logging
import ssl
from typing import Any

import numpy as np
from websockets.exceptions import ConnectionClosed, InvalidStatus, WebSocketException
from websockets.sync.client import ClientConnection, connect

from ..endpoint import Endpoint, refusal
from ..errors import ConfigError, LimitExceeded, ProtocolError
from ..wire import Bytes, to_json
from .base import ChunkConnection
from .http import send_report

MESSAGE_BYTES = 1 << 20
_TOO_BIG = 1009
# The library logs an error when a socket is closed with data unread, and at debug level the token.
_QUIET = logging.Logger("dataservice_client.websocket", logging.CRITICAL)


class _Socket(ClientConnection):
    recv_bufsize = MESSAGE_BYTES


def _failure(error: WebSocketException) -> Exception:
    if isinstance(error, ConnectionClosed) and error.rcvd and error.rcvd.code == _TOO_BIG:
        return LimitExceeded(f"the request is too large: {error.rcvd.reason}")
    return ConnectionError(f"the websocket failed: {error}")


class WebsocketConnection(ChunkConnection):
    transport = "websocket"

    def __init__(self, server: Endpoint, request: dict[str, Any], silence: float) -> None:
        self._server, self._silence = server, silence
        sock = server.connect(silence)
        sock.settimeout(None)
        try:
            # Pings would time out behind bulk data or a paused trainer; the stream has its own heartbeat.
            self._socket = connect(
                server.parts._replace(scheme="wss" if server.secure else "ws").geturl() + "/stream",
                sock=sock,
                ssl=server.tls() if server.secure else None,
                additional_headers=server.headers,
                compression=None,
                ping_interval=None,
                open_timeout=silence,
                close_timeout=0,
                max_size=MESSAGE_BYTES,
                max_queue=4,
                logger=_QUIET,
                create_connection=_Socket,
            ).__enter__()
            self.sock = self._socket.socket
            self._socket.send(to_json(request))
        except InvalidStatus as error:
            raise refusal(error.response.status_code, bytes(error.response.body or b""), server) from None
        except ssl.SSLCertVerificationError as error:
            raise ConfigError(f"cannot trust {server}: {error.verify_message}; `ca_file` names a private CA") from error
        except ConfigError:
            raise
        except ValueError as error:  # The library will not follow one on a socket that it was given.
            raise ProtocolError(f"{server} redirects the websocket: {error}") from error
        except WebSocketException as error:
            raise _failure(error) from error

    def next_chunk(self) -> Bytes:
        try:
            message = self._socket.recv(self._silence)
        except WebSocketException as error:
            raise _failure(error) from error
        if isinstance(message, str):
            raise ProtocolError(f"{self._server} sent text in a binary stream")
        return np.frombuffer(message, np.uint8)

    def report(self, stream: str, seconds: dict[str, float]) -> None:
        send_report(self._server, stream, seconds)

    def close(self) -> None:
        self.interrupt()
        self._socket.close()
