"""Routes that give one batch or one sample, as a safetensors file or as JSON."""

import asyncio
import functools
from typing import Annotated, Any

from fastapi import APIRouter, Header, Path, Query, Response

from dataservice import limits
from dataservice.config.specs import LoaderOptions, LoaderSpec, parse
from dataservice.engine.catalog import LoaderEntry
from dataservice.engine.child import in_child
from dataservice.engine.recipe import StreamRequest
from dataservice.engine.stream import Lease
from dataservice.server.batch_json import BatchJson, to_json
from dataservice.server.catalog_routes import DatasetName, LoaderName
from dataservice.server.replies import BINARY
from dataservice.server.service import Served, Service
from dataservice.server.stream_routes import StepResponse
from dataservice_client import wire

router = APIRouter()
_copying = asyncio.Semaphore(4)  # These copies lie outside the memory budget, so few are made at once.
Count = Annotated[int, Query(ge=0, lt=1 << 62)]
Place = Annotated[int, Path(ge=0, lt=1 << 40, examples=[0])]
Accept = Annotated[str, Header(include_in_schema=False)]
_EITHER: dict[int | str, dict[str, Any]] = {200: {"model": BatchJson, "content": BINARY}}


async def one_batch(service: Service, request: StreamRequest, step: int, limit: int = limits.BATCH_BYTES) -> bytes:
    """Return a copy of the frame of one step."""
    with service.session(request, "batch") as session:
        session.step = step
        await session.opened()
        assert session.stream
        async for chunk in session.stream.chunks():
            if isinstance(chunk, Lease):
                frame = service.engine.view(chunk)
                limits.check("the size of a batch to be converted", len(frame), limit)
                return frame.tobytes()
    raise AssertionError("a plan of one step yields it or raises")


async def one_sample(service: Service, dataset: str, index: int) -> bytes:
    """Return the frame of one sample, before any loader's transforms."""
    loader = LoaderEntry(LoaderSpec(dataset=dataset, batch_size=None), configured=True)
    recipe = await service.catalog.recipe(StreamRequest(loader=dataset), loader)
    frame: bytes = await service.engine.ask(recipe, "sample", index)
    return frame


def _wants_json(accept: str) -> bool:
    return "application/json" in accept.lower() and wire.MEDIA_TYPE not in accept


async def _as_json(frame: bytes) -> Response:
    limits.check("the size of a batch to be converted", len(frame), limits.JSON_BODY_BYTES)
    # Writing millions of numbers would hold the GIL, and so the event loop, for seconds.
    write = functools.partial(to_json, frame)
    body = write() if len(frame) < 1 << 17 else await in_child(write, "writing JSON", lambda _: None)
    return Response(body, media_type="application/json")


@router.get("/loaders/{name}/batches/{step}", tags=["loaders"], responses=_EITHER)
async def get_batch(
    name: LoaderName,
    step: Place,
    service: Served,
    epoch: Count = 0,
    rank: Count = 0,
    world_size: Annotated[int, Query(ge=1, le=limits.WORLD_SIZE)] = 1,
    batch_size: Annotated[int | None, Query(ge=1, le=limits.BATCH_SIZE)] = None,
    accept: Accept = "",
) -> Response:
    """One finished batch: the same values that a stream has at this step. JSON if `Accept` asks for it."""
    options = LoaderOptions(batch_size=batch_size) if batch_size else LoaderOptions()
    cursor = {"epoch": epoch, "rank": rank, "world_size": world_size}
    request = parse(StreamRequest, {"loader": name, "options": options, **cursor})
    if not _wants_json(accept):
        return StepResponse(service, request, step)
    async with _copying:
        return await _as_json(await one_batch(service, request, step, limits.JSON_BODY_BYTES))


@router.get("/datasets/{name}/samples/{index}", tags=["datasets"], responses=_EITHER)
async def get_sample(name: DatasetName, index: Place, service: Served, accept: Accept = "") -> Response:
    """One sample, decoded. JSON if `Accept` asks for it."""
    await service.catalog.dataset(name)  # Waiting for an index must not take a turn from others.
    async with _copying:
        frame = await one_sample(service, name, index)
        return await _as_json(frame) if _wants_json(accept) else Response(frame, media_type=wire.MEDIA_TYPE)
