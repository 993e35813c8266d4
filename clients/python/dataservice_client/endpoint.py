"""A server's address and credentials, and what its refusals mean."""

import json
import os
import socket
import ssl
from dataclasses import dataclass, field
from functools import cached_property
from urllib.parse import SplitResult, urlsplit

from .errors import ConfigError, DataServiceError, ProtocolError, Unavailable, from_json


def default_token(token: str | None) -> str | None:
    token = (token or os.environ.get("DATASERVICE_TOKEN") or "").strip()
    if not (token.isascii() and token.isprintable()):
        raise ConfigError("the token holds characters that cannot travel in a header")
    return token or None


@dataclass(frozen=True)
class Endpoint:
    """`address`, if given, is the one of the host's several addresses to connect to."""

    url: str
    token: str | None = field(default=None, repr=False)
    ca_file: str | None = None
    address: str | None = None

    def __post_init__(self) -> None:
        try:
            sound = self.parts.scheme in ("http", "https", "ws", "wss") and self.parts.hostname and self.port
        except ValueError:
            sound = False
        if not sound:
            raise ConfigError(f"{self.url!r} is not a server's URL; write it like 'http://127.0.0.1:8000'")

    def __str__(self) -> str:
        return f"{self.url} at {self.address}" if self.address else self.url

    @cached_property
    def parts(self) -> SplitResult:
        return urlsplit(self.url.rstrip("/"))

    @property
    def secure(self) -> bool:
        return self.parts.scheme in ("https", "wss")

    @property
    def host(self) -> str:
        return self.parts.hostname or ""

    @property
    def port(self) -> int:
        return self.parts.port or (443 if self.secure else 80)

    @property
    def headers(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {self.token}"} if self.token else {}

    def tls(self) -> ssl.SSLContext:
        try:
            return ssl.create_default_context(cafile=self.ca_file)
        except OSError as error:
            raise ConfigError(f"cannot read certificates from ca_file={self.ca_file!r}: {error}") from error

    def connect(self, timeout: float) -> socket.socket:
        sock = socket.create_connection((self.address or self.host, self.port), timeout)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return sock


def refusal(status: int, body: bytes, server: object) -> DataServiceError:
    """Return the error that a reply other than a success stands for."""
    try:
        content = json.loads(body)
    except ValueError:
        content = None
    if isinstance(content, dict) and "error" in content and "detail" in content:
        return from_json(content)
    # A proxy speaks like this while the server behind it restarts.
    kind = Unavailable if status in (429, 502, 503, 504) else ProtocolError
    return kind(f"{server} answered {status}: {body[:200]!r}")
