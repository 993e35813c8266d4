"""Reads every sample of a dataset in the workers, and notes each one that fails."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from dataservice.cli.local import opened
from dataservice.cli.terminal import Advance
from dataservice.config.redaction import scrubbed
from dataservice.engine.catalog import LoaderEntry
from dataservice.engine.job import Job
from dataservice.engine.recipe import Recipe, StreamRequest
from dataservice.engine.rows import NO_SAMPLE, Faults, Rows, Watch, sample_error
from dataservice.engine.stream import Lease
from dataservice.hashing import derive
from dataservice.server.service import Service
from dataservice_client.errors import CollateError, DataServiceError, SampleError, WorkerError

Failure = dict[str, Any]

_TASK_SECONDS, _TOGETHER = 0.2, 256
# Each sample once and alone: what decides the order, or works on whole batches, has no part in it.
_ONE_BY_ONE: dict[str, Any] = {
    "batch_size": 1,
    "shuffle": False,
    "sampler": None,
    "batch_sampler": None,
    "pack": None,
    "batch_transforms": [],
    "drop_last": False,
    "on_error": "raise",
}


def _run(job: Job, indices: range) -> None:
    array, faults = np.array(indices), Faults(job.recipe.dataset.name, job.pipeline.source, skip=False)
    rows = Rows(array, derive(0, array), np.arange(len(array)), [None] * len(array), faults)
    Watch.cell[0] = indices.start
    with job.pipeline.loading.held():
        job.pipeline.run(rows, np.empty)


def _read(job: Job, indices: range) -> tuple[list[Failure], float]:
    """Runs in a worker. Returns the failures, and the seconds that it took."""
    began, failures = time.perf_counter(), []
    job.pipeline.loading.careful, job.pipeline.loading.midway = True, None
    for start in range(0, len(indices), _TOGETHER):
        part = indices[start : start + _TOGETHER]
        if len(indices) > 4 * _TOGETHER:  # Only cheap samples come this many to a task.
            with contextlib.suppress(Exception):
                _run(job, part)
                continue
        job.pipeline.loading.prefetch(np.array(part))
        for index in part:
            try:
                _run(job, range(index, index + 1))
            except CollateError:  # The sample was read. How it joins others is no fault of its file.
                pass
            except Exception as error:
                named = error if isinstance(error, DataServiceError) and "index" in error.details else None
                failures.append(named or sample_error(job.recipe.dataset.name, job.pipeline.source, index, error))
    Watch.cell[0] = NO_SAMPLE
    return [failure.to_json() for failure in failures], time.perf_counter() - began


def _locate(job: Job, index: int) -> str | None:
    file: str | None = scrubbed(job.pipeline.source.locate(index))
    return file


def _is_iterable(job: Job) -> bool:
    return bool(getattr(job.pipeline.source, "iterable", False))


async def _read_all(service: Service, recipe: Recipe, length: int, count: Callable[[int], None]) -> list[Failure]:
    engine, failures, taken, size = service.engine, [], 0, 1

    async def read(indices: range) -> None:
        nonlocal size
        try:
            found, seconds = await engine.ask(recipe, "apply", _read, indices)
        except (SampleError, WorkerError) as error:  # One of them ends every worker that tries it.
            index = error.details.get("index")
            if index is None and len(indices) > 1:
                for half in (indices[: len(indices) // 2], indices[len(indices) // 2 :]):
                    await read(half)
                return
            index = indices.start if index is None else index
            file = await engine.ask(recipe, "apply", _locate, index)
            failures.append({**error.to_json(), "dataset": recipe.dataset.name, "index": index, "file": file})
            count(1)
            for rest in filter(None, (range(indices.start, index), range(index + 1, indices.stop))):
                await read(rest)
        else:
            failures.extend(found)
            count(len(indices))
            size = max(1, min(int(_TASK_SECONDS * len(indices) / max(seconds, 1e-6)), 4 * len(indices), 1 << 16))

    async def take() -> None:
        nonlocal taken
        while taken < length:
            indices = range(taken, min(length, taken + size))
            taken = indices.stop
            await read(indices)

    await asyncio.gather(*(take() for _ in range(min(512, 2 * engine.pool(recipe.options.pool).size))))
    return sorted(failures, key=lambda failure: failure["index"])


async def _follow(service: Service, recipe: Recipe, limit: int | None, count: Callable[[int], None]) -> list[Failure]:
    """An iterable dataset can only be followed as far as its first failure."""

    async def resolve(_: StreamRequest) -> Recipe:
        return recipe

    with service.engine.session(StreamRequest(loader=recipe.dataset.name), resolve, "batch") as session:
        await session.opened()
        assert session.stream
        counted = 0
        try:
            async for chunk in session.stream.chunks():
                if isinstance(chunk, Lease):
                    session.release(chunk)
                    done = min(session.stream.samples, limit or session.stream.samples)
                    count(done - counted)
                    if (counted := done) == limit:
                        break
        except DataServiceError as error:
            return [{"index": None, "file": None, **error.to_json()}]
    return []


async def check(service: Service, name: str, limit: int | None, advance: Advance) -> dict[str, Any]:
    """Read a dataset, or a loader's dataset through the loader's transforms."""
    spec = service.catalog.loader(name).spec.model_copy(update=_ONE_BY_ONE)
    try:
        dataset, done = await opened(service, spec.dataset, advance), 0
    except DataServiceError as error:  # It may be a damaged list or shard, and the other datasets are still to be read.
        failure = {"index": None, "file": None, **scrubbed(error.to_json())}
        return {"name": name, "dataset": spec.dataset, "samples": 0, "bad": [failure]}
    total = min(filter(None, (dataset.length, limit)), default=dataset.length)
    recipe = await service.catalog.recipe(StreamRequest(loader=name, finish="client"), LoaderEntry(spec, True))

    def count(more: int) -> None:
        nonlocal done
        done += more
        advance(f"{name}: {done:,} samples read", done, total)

    await service.engine.ask(recipe, "open")
    if await service.engine.ask(recipe, "apply", _is_iterable):
        failures = await _follow(service, recipe, limit, count)
    else:
        failures = await _read_all(service, recipe, total if dataset.length and total else 0, count)
    return {"name": name, "dataset": spec.dataset, "samples": done, "bad": failures}
