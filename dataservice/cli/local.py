"""Runs the server's own service with no socket, for the commands that look at a config."""

import asyncio
import contextlib
import os
import sys
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, TypeVar

import uvloop

from dataservice import logs
from dataservice.cli.terminal import Advance, progress_bar
from dataservice.engine.recipe import Dataset
from dataservice.server.service import Service
from dataservice.server.settings import Settings
from dataservice.transforms.fused import warm
from dataservice_client.errors import ConfigError

T = TypeVar("T")


@contextlib.contextmanager
def local_service(flags: dict[str, Any]) -> Iterator[tuple[Service, Advance]]:
    """Meanwhile, what the user's code prints goes to stderr, so that stdout holds the result alone."""
    logs.configure("error")
    sys.stdout.flush()
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        with progress_bar() as advance:
            service = Service(Settings(**{name: value for name, value in flags.items() if value is not None}))
            warm()
            yield service, advance
    finally:
        sys.stdout.flush()
        os.dup2(stdout, 1)
        os.close(stdout)


def chosen(service: Service, name: str | None) -> str:
    """Return `name` if it is a loader's or a dataset's, and by default the config's first."""
    config = service.loaded.config
    if not (name := name or next(iter({**config.loaders, **config.datasets}), None)):
        raise ConfigError("the config has no dataset and no loader")
    service.catalog.loader(name)
    return name


async def opened(service: Service, name: str, advance: Advance) -> Dataset:
    """Open the dataset `name`, and show its indexing."""
    opening = asyncio.create_task(service.catalog.dataset(name))
    while not (await asyncio.wait([opening], timeout=0.1))[0]:
        if progress := service.catalog.entry(name).progress:
            advance(f"{name}: {progress['what']}", progress["done"], progress["total"])
    return opening.result()


def with_workers(service: Service, work: Callable[[], Awaitable[T]]) -> T:
    async def run() -> T:
        service.configure_pools(service.loaded.config)
        watching = asyncio.create_task(service.engine.watch())
        try:
            return await work()
        finally:
            watching.cancel()
            await service.engine.close()

    return uvloop.run(run())
