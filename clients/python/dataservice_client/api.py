"""Plain requests to a server."""

from typing import TYPE_CHECKING, Any

from .endpoint import Endpoint, default_token, refusal
from .errors import Unavailable

if TYPE_CHECKING:
    import httpx


def call(
    url: str,
    method: str,
    path: str,
    *,
    token: str | None = None,
    ca_file: str | None = None,
    headers: dict[str, str] | None = None,
    timeout: float | None = 300,
    **request: Any,
) -> "httpx.Response":
    """Send one request, with httpx's `content`, `json` and `params`, and raise the server's error if it refuses."""
    import httpx

    server = Endpoint(url, default_token(token), ca_file)
    target = server.parts._replace(scheme="https" if server.secure else "http").geturl() + path
    try:
        # No proxy from the environment: the token goes to the named server alone.
        with httpx.Client(verify=server.secure and server.tls(), trust_env=False, timeout=timeout) as client:
            reply = client.request(method, target, headers={**server.headers, **(headers or {})}, **request)
    except httpx.TransportError as error:
        raise Unavailable(f"cannot reach {url}: {error}") from error
    if not reply.is_success:
        raise refusal(reply.status_code, reply.content, url)
    return reply
