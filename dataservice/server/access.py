"""Who may ask what: tokens, the defence of a tokenless server against web pages, and the size of bodies."""

import asyncio
import hmac
import json
import secrets
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from filelock import FileLock
from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from dataservice import limits
from dataservice.config.redaction import scrubbed
from dataservice.engine.store import write_durably
from dataservice.server.settings import Settings, is_loopback
from dataservice_client.errors import AccessDenied, ConfigError, DataServiceError, ProtocolError, Unauthorized

_PROBES = ("/healthz", "/readyz")
# They hold no data, and a browser must load them before it can ask for a token.
_PAGES = ("/", "/docs", "/openapi.json")
_BODY_SECONDS = 60


@dataclass(frozen=True)
class Tokens:
    admin: str | None = field(default=None, repr=False)
    read: str | None = field(default=None, repr=False)
    generated: bool = False
    """Whether `admin` was made just now, and has to be shown."""

    @classmethod
    def of(cls, settings: Settings) -> "Tokens":
        """A server that can be reached from elsewhere always has a token. One that it makes survives a restart."""
        admin, read = ((token or "").strip() or None for token in (settings.token, settings.read_token))
        if not all(token.isascii() and token.isprintable() for token in (admin, read) if token):
            raise ConfigError("a token must be printable ASCII, to travel in a header")
        if admin or (is_loopback(settings.host) and not read):
            return cls(admin, read)
        path = settings.state_dir / "token"
        try:
            settings.state_dir.mkdir(parents=True, exist_ok=True, mode=0o700)
            with FileLock(path.with_suffix(".lock")):
                if kept := path.exists() and path.read_text().strip():
                    return cls(kept, read)
                write_durably(path, f"{(admin := secrets.token_hex(24))}\n".encode())
        except (OSError, UnicodeError) as error:
            raise ConfigError(f"cannot keep a token in {path}: {error}; set --token or --state-dir") from error
        return cls(admin, read, generated=True)

    @property
    def peer(self) -> str | None:
        """A read token that every replica accepts, for a client to show to those that it only learned of."""
        return self.admin and hmac.digest(self.admin.encode(), b"dataservice peer", "sha256").hex()

    def check(self, authorization: str, *, changes: bool) -> None:
        scheme, _, given = authorization.partition(" ")
        offered = given.strip().encode() if scheme.lower() == "bearer" else b""
        admin, *readers = (
            bool(token) and hmac.compare_digest(offered, (token or "").encode())
            for token in (self.admin, self.read, self.peer)
        )
        if not admin and not any(readers):
            raise Unauthorized(
                "the token is wrong"
                if offered
                else "this server needs a token: set DATASERVICE_TOKEN, or send `Authorization: Bearer TOKEN`"
            )
        if changes and not admin:
            raise AccessDenied("this needs the admin token; a read token cannot change the server")


def error_response(error: DataServiceError) -> JSONResponse:
    headers = {"Retry-After": "1"} if error.status == 503 else {}
    if error.status == 401:
        headers["WWW-Authenticate"] = "Bearer"
    return _AsciiJson(scrubbed(error.to_json()), error.status, headers)


class _AsciiJson(JSONResponse):
    """Errors quote file names and requests, which need not be valid Unicode."""

    def render(self, content: object) -> bytes:
        return json.dumps(content).encode()


def _check_local(headers: Headers, *, page: bool) -> None:
    """Without a token, only a program on this host is welcome, and not a web page that runs in a browser here."""
    host = headers.get("host", "localhost")
    try:
        local = is_loopback(urlsplit(f"//{host}").hostname or "")
    except ValueError:
        local = False
    if not local:
        raise AccessDenied(f"a server with no token answers only to localhost, not to the Host {host!r}; set --token")
    origin = headers.get("origin")
    if origin not in (None, f"http://{host}", f"https://{host}"):
        raise AccessDenied(f"a server with no token refuses requests from the Origin {origin!r}")
    if not page and headers.get("sec-fetch-site") in ("cross-site", "same-site"):
        raise AccessDenied("a server with no token refuses requests from other sites")


class Guard:
    """Pure ASGI: Starlette's BaseHTTPMiddleware would turn a stream that fails into a clean, short one."""

    def __init__(self, app: ASGIApp, tokens: Tokens) -> None:
        self._app, self._tokens = app, tokens

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._app(scope, receive, send)
            return
        headers, path, method = Headers(scope=scope), scope["path"], scope.get("method", "GET")
        binary = path == "/slice_scatter" and "json" not in headers.get("content-type", "json")
        limit = limits.BINARY_BODY_BYTES if binary else limits.JSON_BODY_BYTES
        page = method in ("GET", "HEAD") and (path in _PAGES or path.startswith("/static/"))
        try:
            if not self._tokens.admin and path not in _PROBES:
                _check_local(headers, page=page)
            elif not page and path not in _PROBES:
                changes = method in ("PUT", "PATCH", "DELETE") or (method == "POST" and path.startswith("/datasets/"))
                self._tokens.check(headers.get("authorization", ""), changes=changes)
            limits.check("the body size", int(headers.get("content-length", 0)), limit)
        except DataServiceError as error:
            await error_response(error)(scope, receive, send)
            return

        received, due = 0, scope["type"] == "http"

        async def counted() -> Message:
            nonlocal received, due
            try:
                async with asyncio.timeout(_BODY_SECONDS if due else None):
                    message = await receive()
            except TimeoutError:
                raise ProtocolError(f"the body stopped coming for {_BODY_SECONDS} s") from None
            size, due = len(message.get("body", b"")), message.get("more_body", False)
            received += size
            limits.check("the body size", received, limit)
            count(size)
            return message

        with scope["app"].state.service.intake.claim() as count:
            await self._app(scope, counted, send)
