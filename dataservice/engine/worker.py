"""What a worker can be asked to do. The calling process uses the same class when there are no workers."""

import contextlib
import functools
import pickle
import sys
import traceback
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from dataservice import hashing
from dataservice.config.registry import create
from dataservice.engine.cache_file import CacheFile
from dataservice.engine.framing import FrameWriter
from dataservice.engine.job import Job
from dataservice.engine.pipeline import Pipeline
from dataservice.engine.recipe import Made, Outline, Piece, Pulled, Recipe
from dataservice.engine.rows import Faults, Rows
from dataservice.seeding import seed_globals
from dataservice.sources.base import Source
from dataservice.sources.user import UserSource
from dataservice_client import frames, wire
from dataservice_client.arena import Arena
from dataservice_client.errors import ConfigError, DataServiceError, NotFound
from dataservice_client.frames import Frame


class Worker:
    def __init__(self, cache: CacheFile, arena: Arena, number: int = 0, count: int = 1) -> None:
        self._cache, self._arena, self._number, self._count = cache, arena, number, count
        self._recipes: dict[str, Recipe] = {}
        self._jobs: dict[str, Job] = {}
        # Jobs share these, and the last job to go takes them along.
        self._sources: weakref.WeakValueDictionary[str, Source] = weakref.WeakValueDictionary()
        self._pipelines: weakref.WeakValueDictionary[str, Pipeline] = weakref.WeakValueDictionary()
        self._counts: Counter[str] = Counter()
        self.look_ahead: Callable[[], None] | None = None

    def learn(self, key: str, recipe: Recipe, forget: Sequence[str] = ()) -> None:
        for old in forget:
            self._recipes.pop(old, None)
            if job := self._jobs.pop(old, None):
                job.close()
        self._recipes[key] = recipe

    def job(self, key: str) -> Job:
        if key not in self._jobs:
            recipe = self._recipes[key]
            self._jobs[key] = Job(recipe, self._pipeline(recipe), self._counts)
        return self._jobs[key]

    def _pipeline(self, recipe: Recipe) -> Pipeline:
        if pipeline := self._pipelines.get(recipe.program):
            return pipeline
        dataset = recipe.dataset
        dataset.code.activate()
        name = hashing.digest(dataset.name, dataset.version)
        source = self._sources.get(name)
        if source is None:
            source = self._sources[name] = pickle.loads(dataset.source)
        pipeline = Pipeline(recipe, source, self._cache, self._counts)
        if torch := sys.modules.get("torch"):
            self.imported_torch(torch)
        for bound in recipe.bound("worker_init_fn"):
            self._initialise(create("worker_init_fn", bound), source, recipe.options.seed)
        self._pipelines[recipe.program] = pipeline
        return pipeline

    def imported_torch(self, torch: Any) -> None:
        """Called when a pipeline is built in a process that has torch."""

    def _initialise(self, function: Callable[[int], None], source: Source, seed: int) -> None:
        seed = hashing.key("worker", seed)
        seed_globals(seed)
        try:
            with self._as_torch_worker(source, seed):
                function(self._number)
        except Exception as error:
            message = f"worker_init_fn failed: {type(error).__name__}: {error}"
            raise ConfigError(message, traceback=traceback.format_exc()) from error

    @contextlib.contextmanager
    def _as_torch_worker(self, source: Source, seed: int) -> Iterator[None]:
        """Answer `get_worker_info()`, which is how a worker_init_fn reaches its dataset."""
        module: Any = sys.modules.get("torch.utils.data._utils.worker")
        if not module or not isinstance(source, UserSource):
            yield
            return
        # One worker reads all of an iterable dataset, so code that splits it among workers must keep it whole.
        number, count = (0, 1) if source.iterable else (self._number, self._count)
        module._worker_info = module.WorkerInfo(id=number, num_workers=count, seed=seed >> 1, dataset=source.dataset)
        try:
            yield
        finally:
            module._worker_info = None

    def open(self, key: str) -> Outline:
        return self.job(key).outline()

    def preview(self, key: str, epoch: int, limit: int) -> dict[str, Any]:
        return self.job(key).preview(epoch, limit)

    def pull(self, key: str, stream: int, open_streams: Sequence[int], epoch: int, start: int, size: int) -> Pulled:
        return self.job(key).feed(stream, open_streams).pull(epoch, start, size)

    def make(self, key: str, pieces: Sequence[Piece], slot: int, *, careful: bool = False) -> Made:
        job = self.job(key)
        job.pipeline.loading.careful, job.pipeline.loading.midway = careful, self.look_ahead
        return job.make(pieces, FrameWriter(functools.partial(self._arena.slot, slot), objects=job.recipe.objects))

    def assist(self, key: str, piece: Piece, part: int, parts: int) -> None:
        self.job(key).assist(piece, part, parts)

    def prefetch(self, key: str, pieces: Sequence[Piece]) -> None:
        if job := self._jobs.get(key):
            with contextlib.suppress(DataServiceError):  # The task itself will report it, in its turn.
                for piece in pieces:
                    job.prefetch(piece)

    def apply(self, key: str, function: Callable[..., Any], *args: Any) -> Any:
        """Call one of the server's own functions with a job, and `args`."""
        return function(self.job(key), *args)

    def sample(self, key: str, index: int) -> bytes:
        """Return one sample as the dataset gives it, decoded, as a frame."""
        job = self.job(key)
        source = job.pipeline.source
        if not 0 <= index < len(source):
            raise NotFound(f"{job.recipe.dataset.name!r} has {len(source)} samples, so none has the index {index}")
        indices = np.array([index])
        faults = Faults(job.recipe.dataset.name, source, skip=False)
        rows = Rows(indices, hashing.derive(0, indices), np.zeros(1, np.int64), [None], faults)
        seed_globals(int(rows.keys[0]))
        (sample,) = rows.map(lambda *_: source[index]).samples
        info = {"epoch": 0, "step": index, "offset": index, "end": index + 1, "last": index + 1 == len(source)}
        frame = Frame("batch", {**info, "file": source.locate(index)}, sample, [], indices, np.ones(1, bool))
        return wire.join(*frames.lay_out(frame))
