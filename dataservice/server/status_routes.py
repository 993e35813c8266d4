"""Routes that say how the server is doing, and resize its pools."""

import importlib.metadata
import itertools
import time
from collections import defaultdict
from typing import Annotated

from fastapi import APIRouter, Body, Path
from pydantic import Field

from dataservice.config.specs import Name, PoolSpec, Spec
from dataservice.engine.loading import library_build
from dataservice.engine.pool import Pool
from dataservice.engine.stream import Stream
from dataservice.server.bodies import JsonRoute
from dataservice.server.replies import CacheInfo, Health, MemoryInfo, PoolInfo, Problem, Status, StreamInfo, WorkerInfo
from dataservice.server.service import Served, Service
from dataservice_client import stats
from dataservice_client.errors import Unavailable

router = APIRouter(route_class=JsonRoute, tags=["status"])
Seconds = Annotated[float, Field(ge=0, le=1e12)]
_PAUSE_SECONDS = 15
_REPORT = {"stream": 1, **dict.fromkeys(stats.CAUSES, 0.1)}
VERSION = importlib.metadata.version("dataservice")


class Report(Spec):
    """A client's own account of its trainer's time, which the server cannot see."""

    stream: int = Field(description="Its id, which its `beat` frames give.")
    read: Seconds
    decode: Seconds
    transform: Seconds
    queue: Seconds
    network: Seconds
    consumer: Seconds
    finish: Seconds = Field(default=0, description="The part of `transform` that ran in the client.")


@router.get("/healthz")
async def alive() -> Health:
    """Answers as long as the event loop runs."""
    return Health()


@router.get("/readyz")
async def ready(service: Served) -> Health:
    """503 until the datasets are open, and again while the server stops."""
    if not service.ready or service.engine.stopping:
        raise Unavailable("the server is stopping" if service.engine.stopping else "datasets are still being opened")
    return Health()


@router.get("/status")
async def status(service: Served) -> Status:
    """The server's version, its memory, and the samples that failed lately."""
    cache, slots, streams = service.engine.cache, service.engine.slots, service.engine.streams
    hits, misses = (int(streams.totals[name]) for name in ("hits", "misses"))
    return Status(
        version=VERSION,
        build=library_build(),
        ready=service.ready,
        replica=service.name,
        peers=service.peers(),
        cache=CacheInfo(used=cache.used, capacity=cache.capacity, on_disk=cache.on_disk, hits=hits, misses=misses),
        batch_memory=MemoryInfo(used=slots.leased + slots.idle, capacity=slots.budget),
        failures=[Problem(**failure) for failure in streams.failures],
    )


def _pool(pool: Pool) -> PoolInfo:
    workers = [WorkerInfo(pid=each.child.pid, busy=bool(each.calls)) for each in pool.members if each.available]
    return PoolInfo(name=pool.name, size=pool.size, deadline=pool.deadline, restarts=pool.restarts, workers=workers)


@router.get("/pools")
async def list_pools(service: Served) -> list[PoolInfo]:
    """Each pool's workers."""
    return [_pool(pool) for pool in service.engine.pools.values()]


@router.patch("/pools/{name}")
async def change_pool(
    name: Annotated[Name, Path(examples=["default"])],
    change: Annotated[PoolSpec, Body(examples=[{"workers": 2}])],
    service: Served,
) -> PoolInfo:
    """Set a pool's size or deadline until the server restarts. Streams go on, with the same bytes."""
    pool = service.engine.pool(name)
    if "deadline" in change.model_fields_set:
        pool.deadline = change.deadline
    pool.resize(change.workers or pool.size)
    return _pool(pool)


def _judge(stream: Stream, seconds: float) -> tuple[dict[str, float], str]:
    """Return a stream's time split and its verdict."""
    if (stalled := stream.stalled_for) > _PAUSE_SECONDS:  # Its last report, if any, is from before it stopped.
        return stats.time_split({}, 0, stalled), f"The consumer has taken no batch for {stalled:.0f} s."
    if report := stream.reported:
        split = {name: report[name] for name in stats.CAUSES}
        return split, stats.verdict(split, stream.transport, report["finish"])
    # From here, a slow link cannot be told from a slow trainer: both leave batches waiting.
    starved = stream.counts["starved"]
    split = stats.time_split(stream.counts, starved, max(0.0, seconds - starved))
    if not stream.batches:
        return stats.time_split({"starved": seconds}, seconds, 0), "The first batch is still being made."
    if stats.bottleneck(split) == "consumer":
        return split, "The server keeps up: the consumer, or the link to it, sets the pace."
    return split, stats.verdict(split)


def describe_streams(service: Service) -> list[StreamInfo]:
    jobs: defaultdict[tuple[str, str, int], list[Stream]] = defaultdict(list)
    for stream in service.engine.streams.open.values():
        recipe = stream.tasks.recipe
        if stream.transport != "batch" and stream.request.epochs != 0:  # The others are single requests.
            jobs[stream.request.loader, recipe.spec, recipe.world_size].append(stream)
    described = []
    for (loader, _, world_size), streams in jobs.items():
        foremost, present = max(each.step for each in streams), {each.tasks.recipe.rank for each in streams}
        missing = list(itertools.islice((rank for rank in range(world_size) if rank not in present), 16))
        for stream in streams:
            seconds = time.monotonic() - stream.began
            split, verdict = _judge(stream, seconds)
            described.append(
                StreamInfo(
                    id=stream.number,
                    loader=loader,
                    dataset=stream.tasks.recipe.dataset.name,
                    rank=stream.request.rank,
                    world_size=stream.request.world_size,
                    seconds=seconds,
                    buffered_bytes=stream.held_bytes,
                    lag=foremost - stream.step if world_size > 1 else 0,
                    missing_ranks=missing,
                    split=split,
                    bottleneck=stats.bottleneck(split),
                    verdict=verdict,
                    **{name: getattr(stream, name) for name in ("transport", "epoch", "offset")},
                    **{name: getattr(stream, name) for name in ("batches", "samples", "bytes")},
                )
            )
    return described


@router.get("/streams")
async def list_streams(service: Served) -> list[StreamInfo]:
    """The live consumers, counted by what they have been sent."""
    return describe_streams(service)


@router.post("/streams/report")
async def report(report: Annotated[Report, Body(examples=[_REPORT])], service: Served) -> Health:
    """Tell the server how a trainer's last few seconds went, for the stream's verdict."""
    if stream := service.engine.streams.open.get(report.stream):
        stream.reported = report.model_dump(exclude={"stream"})
    return Health()
