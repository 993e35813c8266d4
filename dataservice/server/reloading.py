"""`serve --reload`: picks up edits to the config and to the user's code, for new streams."""

import asyncio
import logging
from pathlib import Path

from watchfiles import Change, awatch

from dataservice.config import files
from dataservice.server.service import Service
from dataservice_client.errors import DataServiceError

log = logging.getLogger(__name__)


async def reload_on_edits(service: Service) -> None:
    def watched() -> set[Path]:
        return {*service.loaded.files, *map(Path, service.catalog.context.code.texts)}

    def matters(_: Change, path: str) -> bool:
        return path.endswith(".py") or Path(path) in watched()

    while folders := {path.parent for path in watched()}:
        # Folders, because editors replace files; not their subfolders, which may hold the data.
        async for _ in awatch(*folders, watch_filter=matters, recursive=False, debounce=300):
            try:
                loaded = await asyncio.to_thread(files.load, service.settings.target, service.settings.overrides)
                await service.catalog.reconfigure(loaded.config)
            except DataServiceError as error:
                log.error("the edit did not load, so the old version goes on serving", extra={"cause": error.message})
                continue
            service.loaded = loaded
            service.configure_pools(loaded.config)
            log.warning("reloaded")
            if folders != {path.parent for path in watched()}:
                break
