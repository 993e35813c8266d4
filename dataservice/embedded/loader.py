"""Takes torch's and Paddle's arguments and the user's live objects, and gives a `DataLoaderClient`."""

import functools
import inspect
import os
import weakref
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from dataservice.config.specs import LoaderOptions, parse, unknown
from dataservice.embedded.arguments import Processes, implied_framework, knows_its_rank
from dataservice.embedded.definition import Definition, KeepingArrays, is_spec
from dataservice.embedded.epochs import ScriptEpochs
from dataservice.embedded.inline import CallingProcess, InlineConnection
from dataservice.embedded.node_cache import Cache, no_cache, node_cache
from dataservice.embedded.private import PrivateServer, Settings
from dataservice.embedded.streams import InlineEpoch, WorkersEpoch
from dataservice.engine.budget import Budget
from dataservice.engine.recipe import StreamRequest
from dataservice.sources.user import UserSource
from dataservice.transforms.base import Collate
from dataservice.transforms.fused import warm
from dataservice_client import ranks
from dataservice_client.errors import ConfigError
from dataservice_client.frameworks import Delivery, delivery
from dataservice_client.loader import BaseLoader, DataLoaderClient
from dataservice_client.receiver import Receiver, Stream

_FIXED = ("dataset", "batch_size", "drop_last", "batch_sampler", "persistent_workers")
_FUNCTIONS = ("collate_fn", "worker_init_fn")


def _stop_all(servers: Iterable[PrivateServer]) -> None:
    for server in list(servers):
        server.stop()


class DataLoader(DataLoaderClient):
    """A replacement for torch's and Paddle's DataLoader that shards itself among the ranks, and resumes exactly.

    It takes their arguments, with torch's in torch's order, and as `options` those of any loader: `seed`, `transforms`,
    `batch_transforms`, `pack`, `tail`, `distributed`, `on_error` and `max_skipped`. The dataset, the samplers and the
    functions may be objects or specs. docs/training.md describes every argument.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Any = None,
        batch_sampler: Any = None,
        num_workers: int = 0,
        collate_fn: Any = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float | None = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: Any = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool | None = None,
        pin_memory_device: str = "",
        in_order: bool = True,
        feed_list: Any = None,
        places: Any = None,
        return_list: bool = True,
        use_buffer_reader: bool = True,
        reader_buffer_size: int = 2,
        use_shared_memory: bool = True,
        rank: int | None = None,
        world_size: int | None = None,
        framework: str | None = None,
        device: Any = None,
        prefetch: int | None = None,
        deadline: float | None = None,
        cache_size: int | str | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        base: str | os.PathLike[str] | None = None,
        **options: Any,
    ) -> None:
        for name in options.keys() - LoaderOptions.model_fields.keys():
            raise ConfigError(unknown("argument", name, [*LoaderOptions.model_fields, *_ARGUMENTS]))
        if feed_list and not return_list:
            raise ConfigError("Paddle's static graphs are not fed by name; set return_list=True")
        if isinstance(places, list | tuple) and len(places) > 1:
            raise ConfigError(f"places={places!r} has several devices; give each process one")
        if places:
            framework, device = framework or "paddle", places[0] if isinstance(places, list | tuple) else places
        if generator is not None and "seed" not in options:
            if not hasattr(generator, "initial_seed"):
                raise ConfigError(f"generator={generator!r} is not a torch.Generator; give `seed` instead")
            options["seed"] = generator.initial_seed()

        settings = {
            "num_workers": num_workers,
            "persistent_workers": persistent_workers,
            "multiprocessing_context": multiprocessing_context,
            "prefetch_factor": prefetch_factor,
            "timeout": timeout,
            "deadline": deadline,
            "cache_size": cache_size,
            "cache_dir": cache_dir and os.path.abspath(os.path.expanduser(cache_dir)),
        }
        self._processes = processes = parse(Processes, settings)
        chosen = framework or implied_framework(dataset)
        as_torch = chosen == "torch" and framework is None and device is None
        self._keeps_arrays = as_torch and not options.get("batch_transforms")
        options |= {"batch_size": batch_size, "shuffle": bool(shuffle), "drop_last": drop_last}
        options |= {"sampler": sampler, "batch_sampler": batch_sampler}
        options |= {"collate_fn": self._collating(collate_fn), "worker_init_fn": worker_init_fn}
        self._definition = definition = Definition({"dataset": dataset, **options}, Path(base or ".").absolute())
        self._sizes = definition.sizes()
        self._own_sampler = None if is_spec(sampler) else sampler
        source = definition.source
        iterable = source.dataset if isinstance(source, UserSource) and source.iterable else None
        self._may_shard_twice = iterable is not None and "distributed" not in options and knows_its_rank(iterable)
        self._script_epochs = ScriptEpochs([sampler, batch_sampler], iterable)

        self.dataset = source.dataset if isinstance(source, UserSource) else source
        self.batch_size = None if batch_sampler is not None else definition.options.batch_size
        self.batch_sampler = None if is_spec(batch_sampler) else batch_sampler
        self.drop_last, self.collate_fn, self.worker_init_fn = drop_last, collate_fn, worker_init_fn
        self.persistent_workers = not definition.objects if persistent_workers is None else persistent_workers
        self.num_workers, self.prefetch_factor, self.timeout = processes.num_workers, prefetch_factor, timeout
        self.pin_memory, self.generator = pin_memory, generator
        BaseLoader.__init__(
            self,
            type(self.dataset).__name__,
            {},
            rank=rank,
            world_size=world_size,
            framework=chosen,
            device=device,
            timeout=processes.patience,
            prefetch=processes.prefetch if prefetch is None else prefetch,
        )
        self._node_cache()  # Now, so that a loader that replaces another finds its samples still there.
        self._constructed = True

    def _collating(self, function: Any) -> Any:
        users = callable(function) and not isinstance(function, Collate)
        return KeepingArrays(function) if users and self._keeps_arrays else function

    def __setattr__(self, name: str, value: Any) -> None:
        if "_constructed" in vars(self):
            if name in _FIXED:
                raise ConfigError(f"`{name}` cannot be set on a loader that exists; make a new loader")
            if name in _FUNCTIONS:
                function = self._collating(value) if name == "collate_fn" else value
                self._definition = self._definition.replacing(name, function)
            elif name == "num_workers":
                self._processes = parse(Processes, {**dict(self._processes), name: value})
            if name in (*_FUNCTIONS, "num_workers"):
                self._retire()
        super().__setattr__(name, value)

    def _detach(self) -> None:
        super()._detach()
        self._cache: Cache | None = None
        self._persistent: PrivateServer | None = None
        self._started: weakref.WeakSet[PrivateServer] = weakref.WeakSet()
        self._prepared = False
        weakref.finalize(self, _stop_all, self._started)

    def __getstate__(self) -> dict[str, Any]:
        self._follow_script()
        return {**super().__getstate__(), "_cache": None, "_persistent": None, "_started": None}

    def _node_cache(self) -> Cache:
        if self._cache is None or self._cache.owner != os.getpid():
            wanted = self._processes.cache_size, self._processes.cache_dir
            self._cache = node_cache(*wanted) if self._definition.source.deterministic else no_cache()
        return self._cache

    # The program's objects may change between epochs.

    def _refresh(self) -> None:
        self._definition.refresh()
        self._sizes = self._definition.sizes()

    def _known(self) -> dict[str, Any]:
        self._locate()
        settled = self._persistent or any(stream.usable for stream in list(self._streams))
        if not settled and self._definition.sizes() != self._sizes:
            self._refresh()
            self._facts = self._job().outline.facts
        return super()._known()

    def _follow_script(self) -> None:
        if (epoch := self._script_epochs.chosen(self._cursor.position.epoch)) is not None:
            super().set_epoch(epoch)

    def set_epoch(self, epoch: int) -> None:
        self._follow_script()
        super().set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        self._follow_script()
        return super().state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._follow_script()
        super().load_state_dict(state)

    def __iter__(self) -> Iterator[Any]:
        self._follow_script()
        return super().__iter__()

    def __aiter__(self) -> AsyncIterator[Any]:
        self._follow_script()
        return super().__aiter__()

    @property
    def sampler(self) -> Any:
        """The script's own sampler, or else an object with `set_epoch` and this rank's number of samples."""
        return _Order(self) if self._own_sampler is None else self._own_sampler

    # Streams.

    def _job(self) -> CallingProcess:
        rank, world_size = self._place.found
        request = StreamRequest(loader="", rank=rank, world_size=world_size, finish="client")
        return CallingProcess(self._definition, self._node_cache(), request)

    def _new_delivery(self) -> Delivery:
        return delivery(self._framework, self._device, pin_memory=self.pin_memory)

    def _stream(self, request: dict[str, Any], delivery: Delivery) -> Stream:
        if self._may_shard_twice and request["world_size"] > 1:
            raise ConfigError(
                f"{self._name} knows its rank, so it may shard itself, and dealing it to the ranks again would drop "
                "samples; set distributed=False if it does, or distributed=True if it yields the same on every rank"
            )
        request = {**request, "loader": ""}
        if not self._persistent:
            self._refresh()
        if request["epochs"] != 0:
            self._place.check_same_order(lambda: self._job().outline.facts)
        if not self.num_workers or request["epochs"] == 0:
            dial = functools.partial(InlineConnection, self._definition, self._node_cache())
            return InlineEpoch(dial, request, delivery, self.stats)
        if not self.persistent_workers:
            return WorkersEpoch(self._start(), {**request, "epochs": 1}, delivery, self.stats, self._prefetch)
        if self._persistent is None or self._persistent.owner != os.getpid():
            self._persistent = self._start()
        return Receiver(self._persistent, request, delivery, self.stats, self._prefetch)

    def _start(self) -> PrivateServer:
        if not self._prepared:
            # Once, here, so that no worker of any epoch has modules to import or kernels to load.
            pipeline = self._job().pipeline
            decodes = pipeline.source.decodes and not pipeline.source.runs_user_code
            if decodes or any(each.transform.needs_channels_last for each in pipeline.operations):
                warm()
            self._slot_bytes, self._prepared = Budget.divide().slots // ranks.local_world_size(), True
        settings = Settings(self._definition, self._processes.pool, self._node_cache(), self._slot_bytes)
        server = PrivateServer(settings, spawn=self._processes.spawn)
        self._started.add(server)
        return server

    def _retire(self) -> None:
        super().close()
        _stop_all(self._started)
        self._persistent = None

    def close(self) -> None:
        """End this loader's processes, and let go of the cache. Its position stays, and it may be iterated again."""
        self._retire()
        self._cache = None

    def __repr__(self) -> str:
        return f"DataLoader({self._name}, batch_size={self.batch_size}, num_workers={self.num_workers})"


_ARGUMENTS = inspect.signature(DataLoader).parameters.keys() - {"options"}


class _Order:
    def __init__(self, loader: DataLoader) -> None:
        self._loader = loader

    def set_epoch(self, epoch: int) -> None:
        self._loader.set_epoch(epoch)

    def __bool__(self) -> bool:
        return True

    def __len__(self) -> int:
        """As in torch, `drop_last` does not count."""
        loader = self._loader
        len(loader)  # Raises if there is no length, and notices a dataset that has changed.
        outline = loader._job().outline
        assert outline.length is not None
        dealing = replace(outline.dealing, drop_last=False)
        whole = max(0, outline.length // dealing.global_batch - 1)
        count, offset = whole * dealing.batch_size, whole * dealing.global_batch
        while (end := dealing.advance(offset, outline.length)) > offset:
            count, offset = count + len(dealing.positions(offset, end)), end
        return count
