"""Routes that list the samplers, and show the indices that a spec gives."""

import inspect
import pickle
import pkgutil
from typing import Annotated, Any, Self

from fastapi import APIRouter, Body
from pydantic import Field, model_validator

from dataservice import limits
from dataservice.config.builtin import BUILTIN
from dataservice.config.registry import parameters
from dataservice.config.specs import Component, LoaderOptions, LoaderSpec, Name, Spec, Tail, parse
from dataservice.engine.catalog import LoaderEntry
from dataservice.engine.recipe import Dataset, StreamRequest
from dataservice.server.bodies import JsonRoute
from dataservice.server.replies import Argument, SamplerInfo, SamplerPreview
from dataservice.server.service import Served
from dataservice.sources.numbered import Numbered

router = APIRouter(route_class=JsonRoute, tags=["samplers"])


class Preview(Spec):
    """A sampler, over a registered `dataset`, or over `length` rows, or over rows with these `labels`."""

    sampler: Component | None = None
    batch_sampler: Component | None = None
    dataset: Name | None = None
    length: int | None = Field(default=None, ge=0, lt=1 << 62)
    labels: list[Annotated[int, Field(ge=-(1 << 63), lt=1 << 63)]] | None = Field(default=None, max_length=1 << 18)
    batch_size: int = Field(default=1, ge=1, le=limits.BATCH_SIZE)
    shuffle: bool = False
    seed: int = 0
    drop_last: bool = False
    tail: Tail = "uneven"
    epoch: int = 0
    rank: int = 0
    world_size: int = 1
    limit: int = Field(default=1000, ge=1, le=100_000, description="Stop once this many indices are shown.")

    @model_validator(mode="after")
    def _check_rows(self) -> Self:
        if sum(value is not None for value in (self.dataset, self.length, self.labels)) != 1:
            raise ValueError("give exactly one of dataset, length and labels")
        return self


@router.get("/samplers")
async def list_samplers() -> list[SamplerInfo]:
    described = []
    for name, path in BUILTIN["sampler"].items():
        cls = pkgutil.resolve_name(path)
        arguments = [
            Argument(
                name=each.name,
                required=(required := each.default is each.empty),
                default=None if required else each.default,
            )
            for each, _ in parameters(cls).values()
        ]
        described.append(SamplerInfo(name=name, description=inspect.getdoc(cls) or "", arguments=arguments))
    return described


@router.post("/samplers/preview")
async def preview_sampler(
    preview: Annotated[Preview, Body(examples=[{"sampler": {"type": "RandomSampler"}, "length": 10}])], service: Served
) -> SamplerPreview:
    """The indices that one rank gets in one epoch. No sample is read."""
    options = parse(LoaderOptions, {name: value for name, value in preview if name in LoaderOptions.model_fields})
    cursor = {"epoch": preview.epoch, "rank": preview.rank, "world_size": preview.world_size}
    request = parse(StreamRequest, {"loader": "preview", "options": options, **cursor})
    loader = LoaderEntry(LoaderSpec(dataset=preview.dataset or "preview"), configured=False)
    if preview.dataset:
        recipe = await service.catalog.recipe(request, loader)
    else:
        rows, code = Numbered(preview.length or 0, preview.labels), service.catalog.context.code
        dataset = Dataset("preview", pickle.dumps(rows), code, rows.fingerprint, rows.version, len(rows), None, None, 0)
        recipe = service.catalog.combine(dataset, loader, request)
    found: dict[str, Any] = await service.engine.ask(recipe, "preview", preview.epoch, preview.limit)
    return SamplerPreview(indices=[index for batch in found["batches"] for index in batch], **found)
