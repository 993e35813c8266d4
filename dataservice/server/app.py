"""The FastAPI application: the routes behind the guard, and one form for every refusal."""

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from dataservice.config.specs import explain
from dataservice.server import batch_routes, catalog_routes, sampler_routes, scatter, status_routes, stream_routes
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


def create_app(service: Service) -> FastAPI:
    app = FastAPI(
        title="dataservice",
        version=status_routes.VERSION,
        summary="Streams prefetched, collated, rank-sharded batches to training jobs.",
        responses=PROBLEMS,
        redoc_url=None,
        redirect_slashes=False,
    )
    app.state.service = service
    for routes in (status_routes, catalog_routes, batch_routes, stream_routes, sampler_routes, scatter):
        app.include_router(routes.router)
    for kind in (DataServiceError, RequestValidationError, HTTPException, ClientDisconnect):
        app.add_exception_handler(kind, _refuse)
    app.add_middleware(Guard, tokens=service.tokens)
    return app
