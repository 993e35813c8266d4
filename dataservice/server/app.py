"""The FastAPI application: the routes behind the guard, and one form for every refusal."""

import functools
from collections.abc import Callable
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from dataservice.config.specs import explain
from dataservice.server import (
    batch_routes,
    catalog_routes,
    metrics,
    pages,
    previews,
    sampler_routes,
    scatter,
    status_routes,
    stream_routes,
)
from dataservice.server.access import Guard, error_response
from dataservice.server.replies import PROBLEMS
from dataservice.server.service import Service
from dataservice_client.errors import ConfigError, DataServiceError, NotFound, ProtocolError


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        causes = [{**cause, "loc": cause["loc"][1:] or cause["loc"]} for cause in error.errors()]
        return error_response(ConfigError(explain(causes)))
    if isinstance(error, HTTPException):
        kind = NotFound if error.status_code == 404 else ProtocolError
        response = error_response(kind(f"{error.detail}: {request.method} {request.scope['path'][:200]!r}"))
        response.status_code = error.status_code
        response.headers.update(error.headers or {})
        return response
    return error_response(error if isinstance(error, DataServiceError) else ProtocolError("the body was cut short"))


def _described(generate: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """Add what the routes do not declare: the token, which the guard checks, and an example of a stream."""
    schema = generate()
    schema["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
    schema["security"] = [{"token": []}, {}]
    for probe in ("/healthz", "/readyz"):
        schema["paths"][probe]["get"]["security"] = []
    example = {"loader": "demo-train", "options": {"batch_size": 64}, "epoch": 0, "offset": 0}
    schema["components"]["schemas"]["StreamRequest"]["examples"] = [example]
    return schema


def create_app(service: Service) -> FastAPI:
    app = FastAPI(
        title="dataservice",
        version=status_routes.VERSION,
        summary="Streams prefetched, collated, rank-sharded batches to training jobs.",
        responses=PROBLEMS,
        docs_url=None,  # FastAPI's pages run scripts from a CDN, in the origin that holds the token.
        redoc_url=None,
        redirect_slashes=False,
    )
    app.state.service = service
    routers = status_routes, metrics, catalog_routes, batch_routes, previews, stream_routes, sampler_routes, scatter
    for routes in (*routers, pages):
        app.include_router(routes.router)
    for kind in (DataServiceError, RequestValidationError, HTTPException, ClientDisconnect):
        app.add_exception_handler(kind, _refuse)
    app.openapi = functools.cache(functools.partial(_described, app.openapi))  # type: ignore[method-assign]
    app.add_middleware(Guard, tokens=service.tokens)
    return app
