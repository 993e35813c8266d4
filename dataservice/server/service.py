"""What the routes serve: an engine and a catalog, set up from settings."""

import asyncio
import logging
import os
import secrets
import socket
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

from fastapi import Depends
from starlette.requests import HTTPConnection

from dataservice import limits
from dataservice.config import files, redaction
from dataservice.config.code import Code
from dataservice.config.context import Context, is_url
from dataservice.config.specs import Config, PoolSpec
from dataservice.engine.budget import Budget, usable_cpus
from dataservice.engine.cache_file import CacheFile
from dataservice.engine.catalog import Catalog, LoaderEntry
from dataservice.engine.core import Engine, Session
from dataservice.engine.recipe import Outline, StreamRequest
from dataservice.hashing import digest
from dataservice.server.access import Tokens
from dataservice.server.bodies import Intake
from dataservice.server.settings import Settings
from dataservice.server.tickets import Tickets
from dataservice_client.errors import ConfigError, DataServiceError

log = logging.getLogger(__name__)


def open_cache(settings: Settings, budget: Budget) -> CacheFile:
    if settings.cache_dir and settings.cache_size != 0:
        try:
            return CacheFile.in_folder(settings.cache_dir, settings.cache_size)
        except OSError as error:
            log.error("cannot use the cache directory; caching in memory instead", extra={"cause": str(error)})
    return CacheFile.in_memory(budget.cache)


def operator_context(settings: Settings, loaded: files.Loaded) -> Context:
    for root in settings.data_roots:
        if not is_url(root) and not os.path.exists(root):
            raise ConfigError(f"--data-root {root} does not exist")
        for flag, folder in (("--state-dir", settings.state_dir), ("--cache-dir", settings.cache_dir)):
            if folder and not is_url(root) and Path(root).resolve().is_relative_to(folder.resolve()):
                raise ConfigError(f"--data-root {root} lies in {flag} {folder}, which no request may read; move one")
    private = (settings.cache_dir, settings.tls_cert, settings.tls_key, *loaded.files)
    return Context(
        state_dir=settings.state_dir.absolute(),
        base=loaded.base,
        roots=tuple(root if is_url(root) else os.path.abspath(root) for root in settings.data_roots),
        private=tuple(Path(path).absolute() for path in private if path),
        code=Code(tuple(map(str, loaded.folders))),
        components=loaded.config.components,
    )


class Service:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.loaded = files.load(settings.target, settings.overrides)
        context = operator_context(settings, self.loaded)
        in_memory = 0 if settings.cache_dir and settings.memory else None if settings.cache_dir else settings.cache_size
        self.budget = Budget.divide(settings.memory, in_memory)
        if self.budget.slots <= 0:
            raise ConfigError("--cache-size must be less than --memory, which covers both the cache and the batches")
        self.tokens = Tokens.of(settings)
        redaction.learn({**os.environ, "credentials": [self.tokens.admin, self.tokens.read]})
        self.intake = Intake(max(self.budget.slots // 4, 2 * limits.JSON_BODY_BYTES))
        self.engine = Engine(open_cache(settings, self.budget), self.budget.slots, settings.max_streams)
        self.catalog = Catalog(self.loaded.config, context, max(2, usable_cpus()))
        self.catalog.restore()
        self.tickets = Tickets(self.engine, self.intake, self.session)
        self.ready = False
        self.port = settings.port
        self.instance = secrets.token_hex(8)
        self.peers: Callable[[], list[str]] = list
        """Gives the URLs of all replicas, this one's too, if something keeps track of them."""

    @property
    def name(self) -> str:
        """Decides which samples this replica caches, so it is the same after a restart."""
        return self.settings.replica_name or digest(socket.gethostname(), self.settings.host, self.port)[:12]

    def configure_pools(self, config: Config) -> None:
        default = config.pools.get("default", PoolSpec())
        default = default.model_copy(update={"workers": self.settings.workers or default.workers})
        self.engine.configure({**config.pools, "default": default})

    def session(self, request: StreamRequest, transport: str) -> Session:
        session = self.engine.session(request, self.catalog.recipe, transport)
        peers = self.peers()
        session.about = {"replica": self.name, "instance": self.instance, "peers": peers}
        if peers:
            session.about["peer_token"] = self.tokens.peer
        session.progress = lambda: self.catalog.entry(self.catalog.loader(request.loader).spec.dataset).progress
        return session

    async def outline(self, request: StreamRequest, loader: LoaderEntry | None = None) -> Outline:
        """Open a loader in a worker, which checks all of its components."""
        outline: Outline = await self.engine.ask(await self.catalog.recipe(request, loader), "open")
        return outline

    async def prepare(self) -> None:
        """Open every dataset and configured loader.

        A dataset that fails may be on a disk that is missing for now, so the others are served, and it is tried again
        when asked for. If the config has nothing else to serve, or a loader is wrong, this raises.
        """
        catalog = self.catalog
        names = list(catalog.datasets)
        results = await asyncio.gather(*map(catalog.dataset, names), return_exceptions=True)
        failed = {name: error for name, error in zip(names, results, strict=True) if isinstance(error, BaseException)}
        for name, error in failed.items():
            if not isinstance(error, DataServiceError):
                raise error
            if name in catalog.config.datasets and failed.keys() >= catalog.config.datasets.keys():
                raise type(error)(f"datasets.{name}: {error.message}", **error.details)
            log.error("a dataset did not open", extra={"dataset": name, "cause": error.message})
        for name, spec in catalog.config.loaders.items():
            try:
                if spec.dataset not in failed:
                    await self.outline(StreamRequest(loader=name, finish="client"))
            except DataServiceError as error:
                raise type(error)(f"loaders.{name}: {error.message}", **error.details) from None
        self.ready = True


async def _service(connection: HTTPConnection) -> Service:
    service: Service = connection.app.state.service
    return service


Served = Annotated[Service, Depends(_service)]
