"""The datasets and loaders that a server knows, and the versions of each dataset."""

import asyncio
import functools
import logging
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

from dataservice.config import redaction
from dataservice.config.context import Bound, Context
from dataservice.config.specs import Component, Config, LoaderOptions, LoaderSpec, parse, unknown
from dataservice.engine.child import in_child
from dataservice.engine.opening import capture_code, open_dataset, users_code
from dataservice.engine.recipe import Dataset, Recipe, StreamRequest
from dataservice.engine.store import Store
from dataservice_client.errors import ConfigError, Conflict, DataServiceError, DatasetChanged, NotFound

log = logging.getLogger(__name__)
T = TypeVar("T")

_OLD_VERSIONS = 4


@dataclass(eq=False)
class DatasetEntry:
    component: Component
    base: Path
    configured: bool
    """From the operator's config, rather than from a request."""
    current: Dataset | None = None
    older: list[Dataset] = field(default_factory=list)
    opening: asyncio.Task[Dataset] | None = None
    progress: dict[str, Any] | None = None
    error: DataServiceError | None = None

    def adopt(self, dataset: Dataset) -> None:
        if self.current and self.current.edition != dataset.edition:
            self.older = [self.current, *self.older][:_OLD_VERSIONS]
        self.current, self.error = dataset, None


@dataclass(frozen=True)
class LoaderEntry:
    spec: LoaderSpec
    configured: bool


def _find(what: str, name: str, known: Mapping[str, T]) -> T:
    if name not in known:
        raise NotFound(unknown(what, name, known))
    return known[name]


class Catalog:
    def __init__(self, config: Config, context: Context, parallel: int) -> None:
        self.config, self.context = config, replace(context, components=config.components)
        self.datasets = {name: DatasetEntry(spec, context.base, True) for name, spec in config.datasets.items()}
        self.loaders = {name: LoaderEntry(spec, True) for name, spec in config.loaders.items()}
        redaction.learn(config.model_dump())
        self._store = Store(context.state_dir)
        self._openers = asyncio.Semaphore(parallel)
        self._changing = asyncio.Lock()
        self._capturing: asyncio.Task[None] | None = None

    def restore(self) -> None:
        """Add what was registered before a restart. The config wins where both have a name."""
        for kind in ("datasets", "loaders"):
            for name, record in self._store.load(kind):
                try:
                    if kind == "loaders":
                        self.loaders.setdefault(name, LoaderEntry(parse(LoaderSpec, record["spec"]), False))
                    else:
                        entry = DatasetEntry(parse(Component, record["spec"]), Path(record["base"]), False)
                        self.datasets.setdefault(name, entry)
                except (ConfigError, KeyError, TypeError) as error:
                    log.error("leaving a stored spec unread", extra={"spec": f"{kind}/{name}", "cause": repr(error)})

    def _context(self, *, configured: bool, base: Path | None = None) -> Context:
        if configured:
            return self.context
        folders = [root for root in self.context.roots if "://" not in root]
        return replace(self.context, trusted=False, base=base or (Path(folders[0]) if folders else self.context.base))

    def entry(self, name: str) -> DatasetEntry:
        return _find("dataset", name, self.datasets)

    def registered_loader(self, name: str) -> LoaderEntry:
        return _find("loader", name, self.loaders)

    def loader(self, name: str) -> LoaderEntry:
        """A dataset's name stands for a loader with default options."""
        if name not in self.loaders and name not in self.datasets:
            raise NotFound(unknown("loader or dataset", name, {*self.loaders, *self.datasets}))
        return self.loaders.get(name) or LoaderEntry(LoaderSpec(dataset=name), True)

    async def load_code(self) -> None:
        """Take a snapshot of the user's code as it is now. If it does not import, the old one stays."""
        if targets := users_code(self.config):
            capture = functools.partial(capture_code, self.context.code, targets)
            self.context = replace(self.context, code=await in_child(capture, "importing your code", lambda _: None))

    async def _open(self, name: str, entry: DatasetEntry) -> Dataset:
        self._capturing = self._capturing or asyncio.create_task(self.load_code())
        await asyncio.shield(self._capturing)
        others = {
            other: Bound(each.component, self._context(configured=each.configured, base=each.base))
            for other, each in self.datasets.items()
            if other != name
        }
        context = replace(self._context(configured=entry.configured, base=entry.base), datasets=others)
        call = functools.partial(open_dataset, name, Bound(entry.component, context))
        entry.progress = {"what": "opening", "done": 0, "total": None}
        try:
            async with self._openers:
                dataset = await in_child(call, f"opening {name!r}", functools.partial(setattr, entry, "progress"))
        except DataServiceError as error:
            entry.error = error
            raise
        finally:
            entry.progress = None
        entry.adopt(dataset)
        return dataset

    async def _opened(self, name: str, entry: DatasetEntry) -> Dataset:
        """Join the entry's opening, or start one. It goes on if the caller gives up: others may be waiting."""
        if entry.opening is None or entry.opening.done():
            entry.opening = asyncio.create_task(self._open(name, entry))
            entry.opening.add_done_callback(lambda done: done.cancelled() or done.exception())
        return await asyncio.shield(entry.opening)

    async def dataset(self, name: str) -> Dataset:
        entry = self.entry(name)
        return entry.current or await self._opened(name, entry)

    async def refresh(self, name: str, *, code: bool = True) -> Dataset:
        entry = self.entry(name)
        if entry.opening:  # It may have passed a file before that was changed.
            await asyncio.wait([entry.opening])
        if code:
            await self.load_code()
        return await self._opened(name, entry)

    async def reconfigure(self, config: Config) -> None:
        """Switch to an edited config, but only once all of its code and datasets have opened."""
        staged = Catalog(config, self.context, 2)
        staged.datasets = {**{n: e for n, e in self.datasets.items() if not e.configured}, **staged.datasets}
        opened = await asyncio.gather(*map(staged.dataset, config.datasets))
        for name, dataset in zip(config.datasets, opened, strict=True):
            if old := self.datasets.get(name):
                staged.datasets[name].current, staged.datasets[name].older = old.current, old.older
            staged.datasets[name].adopt(dataset)
        if not config.datasets:
            await staged.load_code()
        self.config, self.context = config, staged.context
        self.datasets = {
            **{name: entry for name, entry in self.datasets.items() if not entry.configured},
            **{name: staged.datasets[name] for name in config.datasets},
        }
        self.loaders = {**{n: e for n, e in self.loaders.items() if not e.configured}, **staged.loaders}

    def _check_changeable(self, what: str, name: str, entry: DatasetEntry | LoaderEntry | None) -> None:
        if entry and entry.configured:
            raise Conflict(f"the {what} {name!r} comes from the server's config file; change it there")

    async def put_dataset(self, name: str, component: Component) -> None:
        self._check_changeable("dataset", name, self.datasets.get(name))
        entry = DatasetEntry(component, self._context(configured=False).base, False)
        dataset = await self._open(name, entry)
        async with self._changing:
            record = {"spec": component.model_dump(), "base": str(entry.base)}
            await asyncio.to_thread(self._store.save, "datasets", name, record)
            if old := self.datasets.get(name):
                entry.current, entry.older = old.current, old.older
            entry.adopt(dataset)
            self.datasets[name] = entry

    async def put_loader(self, name: str, spec: LoaderSpec) -> None:
        async with self._changing:
            self._check_changeable("loader", name, self.loaders.get(name))
            self.entry(spec.dataset)
            await asyncio.to_thread(self._store.save, "loaders", name, {"spec": spec.model_dump()})
            self.loaders[name] = LoaderEntry(spec, False)

    async def delete_dataset(self, name: str) -> None:
        async with self._changing:
            self._check_changeable("dataset", name, self.entry(name))
            if users := [loader for loader, entry in self.loaders.items() if entry.spec.dataset == name]:
                raise Conflict(f"the dataset {name!r} is used by the loaders {users}; delete those first")
            await asyncio.to_thread(self._store.delete, "datasets", name)
            del self.datasets[name]

    async def delete_loader(self, name: str) -> None:
        async with self._changing:
            self._check_changeable("loader", name, self.registered_loader(name))
            await asyncio.to_thread(self._store.delete, "loaders", name)
            del self.loaders[name]

    async def recipe(self, request: StreamRequest, loader: LoaderEntry | None = None) -> Recipe:
        loader = loader or self.loader(request.loader)
        name = loader.spec.dataset
        dataset = await self.dataset(name)
        if request.version:
            editions = {each.edition: each for each in (*self.entry(name).older, dataset)}
            if request.version not in editions:
                raise DatasetChanged(f"the files or the code of {name!r} changed while it was being read", dataset=name)
            dataset = editions[request.version]
        if request.fingerprint not in (None, dataset.fingerprint):
            raise DatasetChanged(
                f"the dataset {name!r} has the fingerprint {dataset.fingerprint}, not {request.fingerprint}: "
                "its samples have changed, or this server has other data",
                dataset=name,
            )
        return self.combine(dataset, loader, request)

    def combine(self, dataset: Dataset, loader: LoaderEntry, request: StreamRequest) -> Recipe:
        """Lay a request's options over a loader's. Each is trusted as far as its writer is."""
        written, requested = (
            replace(self._context(configured=configured), code=dataset.code)
            for configured in (loader.configured, False)
        )
        given = {option: getattr(request.options, option) for option in request.options.model_fields_set}
        values = {option: getattr(loader.spec, option) for option in LoaderOptions.model_fields}
        options = LoaderOptions.model_construct(**{**values, **_displaced(given), **given})
        contexts = {option: requested if option in given else written for option in values}
        recipe = Recipe.of(dataset, options, contexts, request)
        recipe.spec  # noqa: B018 - kept for workers, which see large arguments where this process sees their digest
        return recipe


def _displaced(given: Mapping[str, Any]) -> dict[str, Any]:
    """A client that chooses the order replaces the loader's way of choosing it, rather than conflict with it."""
    if given.get("batch_sampler"):
        return {"shuffle": False, "sampler": None, "batch_size": 1, "drop_last": False}
    return {"shuffle": False, "batch_sampler": None} if given.get("sampler") else {}
