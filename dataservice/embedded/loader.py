"""Takes torch's and Paddle's arguments and the user's live objects, and gives a `DataLoaderClient`."""

import functools
import os
import sys
import weakref
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from dataservice.config import live
from dataservice.config.context import Bound, Context, default_state_dir
from dataservice.config.specs import Component, LoaderOptions, PoolSpec, parse
from dataservice.embedded.inline import InlineConnection
from dataservice.embedded.private import PrivateServer
from dataservice.engine.budget import Budget
from dataservice.engine.cache_file import CacheFile
from dataservice.engine.opening import open_dataset
from dataservice.engine.recipe import Dataset, Recipe, StreamRequest
from dataservice.seeding import preserved_globals
from dataservice_client.frameworks import Delivery
from dataservice_client.loader import BaseLoader, DataLoaderClient
from dataservice_client.receiver import Receiver, Stream

_COMPONENTS = ("sampler", "batch_sampler", "collate_fn", "worker_init_fn")
_LISTS = ("transforms", "batch_transforms")


def _release(names: list[str]) -> None:
    for name in names:
        live.release(name)


def _resolve(dataset: Dataset, options: LoaderOptions, context: Context, request: StreamRequest) -> Recipe:
    contexts = dict.fromkeys(LoaderOptions.model_fields, context)
    return Recipe.of(dataset, options, contexts, request, objects=True)


class DataLoader(DataLoaderClient):
    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Any = None,
        batch_sampler: Any = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        *,
        rank: int | None = None,
        world_size: int | None = None,
        framework: str | None = None,
        device: Any = None,
        timeout: float | None = None,
        prefetch: int | None = None,
        base: str | os.PathLike[str] | None = None,
        **options: Any,
    ) -> None:
        self.dataset, self.batch_size, self.num_workers = dataset, batch_size, num_workers
        self._held: list[str] = []
        weakref.finalize(self, _release, self._held)
        options |= {"batch_size": batch_size, "shuffle": bool(shuffle), "collate_fn": collate_fn}
        options |= {"sampler": sampler, "batch_sampler": batch_sampler}
        options |= {name: self._spec(options[name]) for name in _COMPONENTS if options.get(name) is not None}
        options |= {name: [self._spec(each) for each in options[name]] for name in _LISTS if name in options}
        self._loader_options = parse(LoaderOptions, options)
        self._context = Context(default_state_dir(), Path(base or ".").absolute())
        with preserved_globals():
            self._opened = open_dataset("dataset", Bound(parse(Component, self._spec(dataset)), self._context))
        self._budget = Budget.divide()
        self._cache = CacheFile.in_memory(self._budget.cache)
        self._server: PrivateServer | None = None
        framework = framework or next((name for name in ("torch", "paddle", "jax") if name in sys.modules), "numpy")
        place = {"rank": rank, "world_size": world_size, "framework": framework, "device": device}
        BaseLoader.__init__(self, "dataset", {}, timeout=timeout, prefetch=prefetch, **place)

    def _spec(self, value: Any) -> Any:
        if isinstance(value, str | Component) or (isinstance(value, Mapping) and value.keys() & {"type", "_target_"}):
            return self._plain(value)
        self._held.append(live.hold(value))
        return self._held[-1]

    def _plain(self, value: Any) -> Any:
        if isinstance(value, Mapping):
            return {name: self._plain(item) for name, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._plain(item) for item in value]
        if isinstance(value, str | int | float | Component | None):
            return value
        return os.fspath(value) if isinstance(value, os.PathLike) else self._spec(value)

    def _stream(self, request: dict[str, Any], delivery: Delivery) -> Stream:
        resolve = functools.partial(_resolve, self._opened, self._loader_options, self._context)
        if not self.num_workers or request["epochs"] == 0:
            return Stream(functools.partial(InlineConnection, resolve, self._cache), request, delivery, self.stats)
        if self._server is None or self._server.owner != os.getpid():
            self._server = PrivateServer(resolve, PoolSpec(workers=self.num_workers), self._cache, self._budget.slots)
        return Receiver(self._server, request, delivery, self.stats, self._prefetch)

    def close(self) -> None:
        super().close()
        if self._server:
            self._server.stop()
        self._server = None

    def __repr__(self) -> str:
        return f"DataLoader({type(self.dataset).__name__}, batch_size={self.batch_size})"
