"""The engine as a whole: pools, memory and streams, behind whichever transports are put in front of it."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from dataservice import limits
from dataservice.config.redaction import scrubbed
from dataservice.config.specs import PoolSpec, unknown
from dataservice.engine import forking, planner, worker_memory
from dataservice.engine.budget import machine_memory, usable_cpus
from dataservice.engine.cache_file import CacheFile
from dataservice.engine.pool import TICK, Pool
from dataservice.engine.recipe import Outline, Recipe, StreamRequest
from dataservice.engine.slots import Slots
from dataservice.engine.stream import Lease, Stream
from dataservice.engine.streams import Streams
from dataservice.engine.tasks import ask
from dataservice_client import frames
from dataservice_client.errors import DataServiceError, NotFound, Unavailable
from dataservice_client.wire import Bytes

log = logging.getLogger(__name__)

Resolve = Callable[[StreamRequest], Awaitable[Recipe]]


def opening_frame(outline: Outline, offset: int, **more: Any) -> bytes:
    return frames.notice("open", {**outline.facts, "offset": offset, **more})


def error_frame(error: DataServiceError) -> bytes:
    return frames.notice("error", scrubbed(error.to_json()))


class Engine:
    """Make it before the event loop and any socket: workers keep what is open by then."""

    def __init__(self, cache: CacheFile, slot_bytes: int, max_streams: int = limits.STREAMS) -> None:
        self.cache, self.slots = cache, Slots(slot_bytes)
        self.streams = Streams(self.slots, max_streams)
        self.pools: dict[str, Pool] = {}
        self.stopping = False
        forking.keep_open_descriptors()

    def configure(self, pools: Mapping[str, PoolSpec]) -> None:
        for name, spec in {"default": PoolSpec(), **pools}.items():
            size = spec.workers or usable_cpus()
            if pool := self.pools.get(name):
                pool.size, pool.deadline = size, spec.deadline
                pool.renew()
            else:
                self.pools[name] = Pool(name, size, spec.deadline, self.cache, self.slots.fd)

    def pool(self, name: str) -> Pool:
        if name not in self.pools:
            raise NotFound(unknown("pool", name, self.pools))
        return self.pools[name]

    async def watch(self) -> None:
        limit = machine_memory()
        while True:
            await asyncio.sleep(TICK)
            try:
                self._police(limit)
                for pool in self.pools.values():
                    pool.tick()
                self.streams.tick()
            except (OSError, MemoryError):  # Out of descriptors or memory, for now.
                log.exception("could not look after the workers")

    def _police(self, limit: int) -> None:
        cache, slots = self.cache, self.slots
        capacity, used = (0, 0) if cache.on_disk else (cache.capacity, cache.used)
        members = [member for pool in self.pools.values() for member in pool.members]
        worker_memory.police(members, limit, capacity + slots.budget, used + slots.leased + slots.idle)

    def drain(self) -> None:
        """End every stream after the frames already on their way. Clients ask again, here or elsewhere."""
        self.stopping = True
        for stream in list(self.streams.open.values()):
            stream.stop()

    async def close(self) -> None:
        for pool in self.pools.values():
            pool.close()
        while any(pool.members for pool in self.pools.values()):
            await asyncio.sleep(0.002)

    async def ask(self, recipe: Recipe, method: str, *args: Any) -> Any:
        pool = self.pool(recipe.options.pool)
        with self.streams.admission():
            return await ask(pool, self.streams.job(recipe, pool).lane, method, *args)

    def view(self, lease: Lease) -> Bytes:
        """Return a lease's frames as an array of its own, which is the base of every view that is made of it."""
        start, end = lease.extent
        return np.frombuffer(self.slots.arena.slot(lease.task.slot.number, end).data[start:end], np.uint8)

    def session(self, request: StreamRequest, resolve: Resolve, transport: str) -> "Session":
        return Session(self, request, resolve, transport)


class Session(AbstractContextManager["Session"]):
    """One request for a stream, from before its dataset is open until its connection has gone."""

    def __init__(self, engine: Engine, request: StreamRequest, resolve: Resolve, transport: str) -> None:
        self._engine, self.request, self._resolve, self._transport = engine, request, resolve, transport
        self._exits = contextlib.ExitStack()
        self._opening: asyncio.Task[Stream] | None = None
        self.stream: Stream | None = None
        self.hang_up: Callable[[], None] = lambda: None
        self.backlog: Callable[[], int] = lambda: 0
        """Set by a network transport: counts the bytes that have not reached the client yet."""
        self.progress: Callable[[], Any] = lambda: None
        self.step: int | None = None
        """If set, the stream is this one step."""
        self.about: dict[str, Any] = {}
        """What the server adds to the opening frame."""

    def __exit__(self, *_: object) -> None:
        if self._opening:
            self._opening.cancel()
        self._exits.close()

    async def _open(self) -> Stream:
        engine, request = self._engine, self.request
        if engine.stopping:
            raise Unavailable("the server is stopping", retry_after=0)
        self._exits.enter_context(engine.streams.admission())
        recipe = await self._resolve(request)
        if engine.stopping:  # Opening the dataset took time.
            raise Unavailable("the server is stopping", retry_after=0)
        joined = engine.streams.stream(request, recipe, engine.pool(recipe.options.pool), self._transport, self.backlog)
        self.stream = stream = self._exits.enter_context(joined)
        stream.hang_up = lambda: self.hang_up()
        stream.outline = outline = await asyncio.shield(stream.tasks.open())
        if self.step is None:
            # A request for the facts alone may come before a resume, from which the tail can be dealt.
            offset = planner.first_offset(outline, request.epoch, request.offset) if request.epochs != 0 else 0
            plan = planner.plan(outline, request.epoch, offset, request.epochs, request.share)
        else:
            offset, plan = 0, planner.one_step(outline, request.epoch, self.step)
        stream.start(plan, opening_frame(outline, offset, **self.about))
        return stream

    async def opened(self) -> bool:
        """Wait for the stream to open, for one heartbeat at most. Raises if it is refused."""
        if self._opening is None:
            self._opening = asyncio.create_task(self._open())
            self._opening.add_done_callback(lambda done: done.cancelled() or done.exception())
        await asyncio.wait([self._opening], timeout=self.request.heartbeat)
        return self._opening.done() and bool(self._opening.result())

    def release(self, lease: Lease) -> None:
        if self.stream:
            self.stream.release(lease)

    async def chunks(self) -> AsyncGenerator[bytes | Lease, None]:
        """Yield the stream's bytes. A failure is its last frame."""
        try:
            while not await self.opened():
                progress = self.stream.tasks.lane.progress if self.stream else self.progress()
                yield frames.notice("beat", {"progress": progress})
            assert self.stream
            async for chunk in self.stream.chunks():
                yield chunk
        except DataServiceError as error:
            yield error_frame(error)
