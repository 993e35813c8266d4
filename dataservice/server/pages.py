"""Serves the web page and the API's page. Neither holds data: their scripts ask for it, with the token."""

from pathlib import Path

from fastapi import APIRouter, Response

from dataservice_client.errors import NotFound

router = APIRouter(include_in_schema=False)

_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_FILES = {path.name: path for path in Path(__file__).with_name("static").iterdir() if path.suffix in _TYPES}
_HEADERS = {
    # With trusted types required and no policy allowed, the browser refuses to parse any string as markup.
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}


@router.api_route("/static/{name}", methods=["GET", "HEAD"])
def static(name: str) -> Response:
    if name not in _FILES:
        raise NotFound(f"the page has no file {name[:200]!r}")
    return Response(_FILES[name].read_bytes(), headers=_HEADERS, media_type=_TYPES[_FILES[name].suffix])


@router.api_route("/", methods=["GET", "HEAD"])
def page() -> Response:
    return static("index.html")


@router.api_route("/docs", methods=["GET", "HEAD"])
def docs() -> Response:
    return static("docs.html")
