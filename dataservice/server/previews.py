"""One batch in pictures, beside the samples that it was made from. The page and `dataservice preview` both use it."""

import asyncio
import functools
import json
import weakref
from dataclasses import dataclass, field, replace
from typing import Annotated, Any

import numpy as np
from fastapi import APIRouter, Query, Request
from pydantic import Field
from starlette.requests import ClientDisconnect

from dataservice import limits
from dataservice.config.context import Bound
from dataservice.config.redaction import scrubbed
from dataservice.config.registry import builtin_name, create
from dataservice.config.specs import LoaderOptions, Spec, parse
from dataservice.engine.child import in_child
from dataservice.engine.job import Job
from dataservice.engine.recipe import Recipe, StreamRequest
from dataservice.engine.rows import Faults, Rows
from dataservice.hashing import derive
from dataservice.seeding import seed_globals
from dataservice.server.batch_routes import Place, one_batch
from dataservice.server.catalog_routes import LoaderName
from dataservice.server.pictures import Legend, draw
from dataservice.server.replies import BatchPreview, PreviewRow, Problem, View
from dataservice.server.service import Served, Service
from dataservice.server.stream_routes import until_disconnect
from dataservice.server.unbatching import row_of
from dataservice.sources.user import UserSource
from dataservice_client import frames, wire
from dataservice_client.errors import NotFound
from dataservice_client.finish import finish

router = APIRouter()
_BYTES = 512 << 20  # The batch is copied on the event loop.
_turns: weakref.WeakKeyDictionary[Service, asyncio.Semaphore] = weakref.WeakKeyDictionary()


class Selection(Spec):
    """Which batch to show, and which of its rows."""

    epoch: int = Field(default=0, ge=0, lt=1 << 62)
    rank: int = Field(default=0, ge=0, lt=1 << 62)
    world_size: int = Field(default=1, ge=1, le=limits.WORLD_SIZE)
    batch_size: int | None = Field(default=None, ge=1, le=limits.BATCH_SIZE, description="Default: the loader's.")
    start: int = Field(default=0, ge=0, le=limits.BATCH_SIZE, description="The first row to show.")
    limit: int = Field(default=16, ge=1, le=64, description="How many rows to show.")
    side: int = Field(default=256, ge=32, le=1024, description="The longer side of each picture, in pixels.")


@dataclass(frozen=True)
class _Originals:
    transforms: list[Bound]
    """The Normalize and Tokenize steps: the dataset's own, and then the loader's."""
    files: dict[int, str | None] = field(default_factory=dict)
    views: dict[int, View] = field(default_factory=dict)
    failures: list[Problem] = field(default_factory=list)
    iterable: bool = False


def _builtin(bound: Bound) -> str | None:
    """Return the name of a transform that drawing has to undo."""
    name = builtin_name("transform", bound.component.type)
    return name if name in ("Normalize", "Tokenize") and bound.component.type not in bound.context.components else None


def _originals(job: Job, indices: list[int], legend: Legend) -> _Originals:
    """Runs in a worker, where the dataset is already constructed and a sample that hangs meets a deadline."""
    source, recipe = job.pipeline.source, job.recipe
    transforms = list(filter(_builtin, [*source.defaults().get("transforms", []), *recipe.bound("transforms")]))
    if isinstance(source, UserSource) and source.iterable:
        return _Originals(transforms, iterable=True)
    files = {index: scrubbed(source.locate(index)) for index in indices}
    if recipe.options.pack:  # A row is made of several documents.
        return _Originals(transforms, files)

    def read(row: int, index: int, _: Any) -> View:
        seed_globals(index)
        return draw(source[index], legend)

    array, faults = np.array(indices, np.int64), Faults(recipe.dataset.name, source, skip=True)
    rows = Rows(array, derive(0, array), np.arange(len(array)), [None] * len(array), faults).map(read, users=True)
    views = dict(zip(rows.indices.tolist(), rows.samples, strict=True))
    return _Originals(transforms, files, views, [Problem(**failure) for failure in faults.skipped])


def _results(data: bytes, recipe: Recipe, transforms: list[Bound], rows: range, legend: Legend) -> list[View]:
    """Runs in a process of its own, which has the frame without a copy."""
    for bound in transforms:
        step = create("transform", bound)
        if _builtin(bound) == "Normalize":
            legend = replace(legend, normalised=[*legend.normalised, (step.mean, step.std)])
        else:
            legend = replace(legend, decode=step.decode)
    frame = frames.parse(*wire.load(data))
    batch, unbatched = finish(frame.batch, frame.steps), recipe.options.batch_size is None
    return [draw(batch if unbatched else row_of(batch, row, len(frame.indices)), legend) for row in rows]


async def _samples(service: Service, dataset: str, step: int, selection: Selection) -> BatchPreview:
    """Show a dataset by itself, `limit` samples to a step. They are not collated, so their sizes may differ."""
    recipe = await service.catalog.recipe(StreamRequest(loader=dataset))
    length, size = recipe.dataset.length or 0, selection.limit
    steps, indices = -(-length // size), range(length)[step * size : (step + 1) * size]
    legend = Legend(selection.side, recipe.dataset.classes or ())
    found: _Originals = await service.engine.ask(recipe, "apply", _originals, list(indices), legend)
    if found.iterable:
        return await preview(service, dataset, step, selection.model_copy(update={"batch_size": size}))
    if not indices:
        raise NotFound(f"{dataset!r} has no step {step}, of the {steps} that its {length} samples make from step 0")
    rows = [
        PreviewRow(row=index - indices.start, index=index, file=found.files[index], original=view)
        for index, view in found.views.items()
    ]
    return BatchPreview(loader=dataset, step=step, steps=steps, size=len(indices), rows=rows, skipped=found.failures)


async def preview(service: Service, loader: str, step: int, selection: Selection) -> BatchPreview:
    if loader not in service.catalog.loaders and selection.batch_size is None:
        return await _samples(service, loader, step, selection)
    cursor = selection.model_dump(include={"epoch", "rank", "world_size"})
    options = LoaderOptions(batch_size=selection.batch_size) if selection.batch_size else LoaderOptions()
    request = parse(StreamRequest, {"loader": loader, "options": options, "finish": "client", **cursor})
    # Each takes a process and a whole batch, and training has the first claim on both.
    async with _turns.setdefault(service, asyncio.Semaphore(2)):
        recipe, outline = await service.catalog.recipe(request), await service.outline(request)
        data = await one_batch(service, request.model_copy(update={"version": recipe.dataset.edition}), step, _BYTES)
        tensors, metadata = wire.load(data)
        indices, valid = tensors[frames.INDICES], tensors[frames.VALID]
        rows = range(len(indices))[selection.start : selection.start + selection.limit]
        legend = Legend(selection.side, recipe.dataset.classes or ())
        shown = indices[rows.start : rows.stop].tolist()
        originals: _Originals = await service.engine.ask(recipe, "apply", _originals, shown, legend)
        call = functools.partial(_results, data, recipe, originals.transforms, rows, legend)
        results = await in_child(call, "drawing the batch", lambda _: None)
    info = json.loads(metadata["info"])
    return BatchPreview(
        loader=loader,
        step=step,
        steps=outline.facts["steps"],
        size=len(indices),
        skipped=[Problem(**each) for each in info.get("skipped", [])],
        rows=[
            PreviewRow(
                row=row,
                index=index,
                valid=bool(valid[row]),
                file=originals.files.get(index),
                original=originals.views.get(index),
                result=result,
            )
            for row, index, result in zip(rows, shown, results, strict=True)
        ],
        **cursor,
    )


@router.get("/loaders/{name}/pictures/{step}", tags=["loaders"])
async def get_pictures(
    name: LoaderName, step: Place, selection: Annotated[Selection, Query()], service: Served, request: Request
) -> BatchPreview:
    """Rows of one batch as pictures and text, each beside its original sample.

    For a dataset's name and no `batch_size`, the samples alone, `limit` to a step.
    """
    drawn: list[BatchPreview] = []

    async def work() -> None:
        drawn.append(await preview(service, name, step, selection))

    # The page drops its request at each click, and a far step of an iterable dataset may take for ever.
    await until_disconnect(work(), request.receive)
    if not drawn:
        raise ClientDisconnect
    return drawn[0]
