"""Routes that list, register and remove datasets and loaders."""

from typing import Annotated, Any

from fastapi import APIRouter, Body, Path, Response

from dataservice.config.builtin import BUILTIN
from dataservice.config.redaction import HIDDEN, scrubbed
from dataservice.config.registry import builtin_name
from dataservice.config.specs import Component, LoaderSpec, Name
from dataservice.engine.catalog import DatasetEntry, LoaderEntry
from dataservice.engine.recipe import StreamRequest
from dataservice.server.bodies import JsonRoute
from dataservice.server.replies import DatasetInfo, LoaderInfo, Progress
from dataservice.server.service import Served

router = APIRouter(route_class=JsonRoute)
DatasetName = Annotated[Name, Path(examples=["demo"])]
LoaderName = Annotated[Name, Path(examples=["demo-train"])]
NewName = Annotated[Name, Path(examples=["mine"])]


def _dataset(name: str, entry: DatasetEntry) -> DatasetInfo:
    fields = ("length", "fingerprint", "classes", "histogram")
    return DatasetInfo(
        name=name,
        type=entry.component.type,
        spec=None if entry.configured else scrubbed(entry.component.model_dump()),
        status="ready" if entry.current else "failed" if entry.error and not entry.progress else "opening",
        version=entry.current.version if entry.current else None,
        progress=Progress(**entry.progress) if entry.progress else None,
        error=scrubbed(entry.error.message) if entry.error else None,
        **{field: getattr(entry.current, field, None) for field in fields},
    )


def _without_users_arguments(value: Any) -> Any:
    """The operator's own code may take a secret under any name."""
    if isinstance(value, list) and value and not isinstance(value[0], int | float):
        return [_without_users_arguments(item) for item in value]
    if not isinstance(value, dict):
        return value
    name = value.get("_target_", value.get("type"))
    if isinstance(name, str) and not any(builtin_name(kind, name) for kind in BUILTIN):
        args = value.get("args") if "type" in value else value.keys() - {"_target_"}
        return {"type": name, "args": [HIDDEN] if isinstance(args, list) else dict.fromkeys(sorted(args or ()), HIDDEN)}
    return {key: _without_users_arguments(item) for key, item in value.items()}


def _loader(name: str, entry: LoaderEntry) -> LoaderInfo:
    spec = entry.spec.model_dump()
    shown = scrubbed(_without_users_arguments(spec) if entry.configured else spec)
    return LoaderInfo(
        name=name, configured=entry.configured, **{**shown, "dataset": entry.spec.dataset, "pool": entry.spec.pool}
    )


@router.get("/datasets", tags=["datasets"])
async def list_datasets(service: Served) -> list[DatasetInfo]:
    return [_dataset(*item) for item in service.catalog.datasets.items()]


@router.get("/datasets/{name}", tags=["datasets"])
async def get_dataset(name: DatasetName, service: Served) -> DatasetInfo:
    return _dataset(name, service.catalog.entry(name))


@router.put("/datasets/{name}", tags=["datasets"])
async def put_dataset(
    name: NewName,
    component: Annotated[Component, Body(examples=[{"type": "Demo", "args": {"length": 100}}])],
    service: Served,
) -> DatasetInfo:
    """Index a dataset, and keep it across restarts. Its paths must lie under a `--data-root`."""
    await service.catalog.put_dataset(name, component)
    return _dataset(name, service.catalog.entry(name))


@router.delete("/datasets/{name}", tags=["datasets"], status_code=204)
async def delete_dataset(name: NewName, service: Served) -> Response:
    await service.catalog.delete_dataset(name)
    return Response(status_code=204)


@router.post("/datasets/{name}/refresh", tags=["datasets"])
async def refresh_dataset(name: DatasetName, service: Served) -> DatasetInfo:
    """Pick up changed files and edited code, for new streams. If that fails, the old version goes on serving."""
    await service.catalog.refresh(name)
    return _dataset(name, service.catalog.entry(name))


@router.get("/loaders", tags=["loaders"])
async def list_loaders(service: Served) -> list[LoaderInfo]:
    return [_loader(*item) for item in service.catalog.loaders.items()]


@router.get("/loaders/{name}", tags=["loaders"])
async def get_loader(name: LoaderName, service: Served) -> LoaderInfo:
    return _loader(name, service.catalog.registered_loader(name))


@router.put("/loaders/{name}", tags=["loaders"])
async def put_loader(
    name: NewName,
    spec: Annotated[LoaderSpec, Body(examples=[{"dataset": "demo", "batch_size": 16, "shuffle": True}])],
    service: Served,
) -> LoaderInfo:
    """Check a loader, and keep it across restarts."""
    entry = LoaderEntry(spec, configured=False)
    await service.outline(StreamRequest(loader=name), entry)
    await service.catalog.put_loader(name, spec)
    return _loader(name, entry)


@router.delete("/loaders/{name}", tags=["loaders"], status_code=204)
async def delete_loader(name: NewName, service: Served) -> Response:
    await service.catalog.delete_loader(name)
    return Response(status_code=204)
