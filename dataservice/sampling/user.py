"""Runs a user's sampler, unchanged, so that it gives the same order every time that an epoch is read."""

import copy
import inspect
import itertools
import operator
import random
import sys
import traceback
from collections.abc import Iterable, Iterator, Mapping, Sized
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from dataservice import hashing, limits
from dataservice.config import live
from dataservice.config.context import Bound
from dataservice.sampling.arguments import DATASETS
from dataservice.sampling.base import Sampler
from dataservice.sampling.order import HELD, LONGEST, Order, Setting
from dataservice.seeding import seed_globals
from dataservice_client.arrays import as_array
from dataservice_client.errors import ConfigError, DataServiceError

RANKS = ("rank", "shard_id", "data_parallel_rank", "local_rank")
WORLD_SIZES = ("num_replicas", "nranks", "num_shards", "data_parallel_size", "world_size")

_LISTS = (list, tuple, range, np.ndarray)
_DECIDING = ("seed", "shuffle", "replacement", "batch_size", "drop_last")
_PER_SHARD = ("num_samples", "indices", "weights")
# These two are part of the order: the global generators are seeded anew for each chunk.
_INDICES_A_CHUNK, _BATCHES_A_CHUNK = 256, 8


def _nested(made: Any) -> list[Any]:
    """Return a sampler and those that it wraps, as torch's BatchSampler does."""
    found = [made]
    for outer in found:
        inner = (getattr(outer, name, None) for name in ("sampler", "batch_sampler"))
        found.extend([one for one in inner if isinstance(one, Iterable) and not any(one is seen for seen in found)])
    return found


def _integer(values: Mapping[str, Any], names: Iterable[str]) -> int | None:
    return next((int(values[name]) for name in names if isinstance(values.get(name), int | np.integer)), None)


def _is_torch_generator(value: Any) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Generator)


def _deciding(sampler: Any, names: Iterable[str]) -> Any:
    """Return the usual attributes that decide an order. They are all that identifies a program's own object."""
    values = {name: getattr(sampler, name, None) for name in names}
    generator: Any = getattr(sampler, "generator", None)
    found = {"generator": generator.initial_seed() if _is_torch_generator(generator) else None}
    for name, value in {**values, "itself": sampler}.items():
        if isinstance(value, int | range) or (isinstance(value, list | tuple) and {*map(type, value)} <= {int, float}):
            found[name] = repr(value)
        elif (array := as_array(value)) is not None and array.dtype.kind in "biuf":
            found[name] = hashing.digest(array)
    return [type(sampler).__name__, found]


def _reseed(generator: Any, key: int) -> None:
    if isinstance(generator, random.Random | np.random.RandomState):
        generator.seed(key >> 32)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(key).state
    elif _is_torch_generator(generator):
        generator.manual_seed(key)


class UserSampler(Sampler):
    """Anything with `__iter__`. The object itself is never advanced: each epoch runs on a copy."""

    spooled = True
    _added: Sampler | None = None

    def __init__(self, made: Any, bound: Bound | None, offered: Mapping[str, Any]) -> None:
        self._made, self._bound, self._offered = made, bound, offered
        self.name = type(made).__name__
        if not isinstance(made, Iterable) or isinstance(made, str | bytes | Mapping):
            raise ConfigError(f"{self.name} is not a sampler: that is an object whose __iter__ yields indices")
        if inspect.isgenerator(made):
            raise ConfigError("a generator can be read only once, so it is no sampler; put it in a class's __iter__")
        if isinstance(made, Sampler):
            self.num_samples = None if made.arguments else made._limit
        self.shuffle = isinstance(made, Sampler) and made.shuffle is True

    @property
    def child(self) -> Sampler | None:
        return self._added or (self._made.child if isinstance(self._made, Sampler) else None)

    @child.setter
    def child(self, sampler: Sampler | None) -> None:
        self._added = sampler

    def original(self) -> object:
        return self._made

    def is_listed(self) -> bool:
        return isinstance(self._made, _LISTS)

    def to_spec(self) -> dict[str, Any]:
        if not self.is_listed():
            raise self.unsendable()
        return {"type": "SubsetSampler", "args": {"indices": self._listed()}}

    def own_size(self) -> int | None:
        return LONGEST if self.child is None else None

    def own_num_samples(self) -> int | None:
        if (known := self.num_samples or self._length()) is not None:
            return known
        counted = sum(1 for _ in itertools.islice(self._copy(), HELD))
        return counted if counted < HELD else None

    def place(self) -> tuple[int, int] | None:
        """Return the rank and world size that the sampler holds, or that its constructor was given."""
        given = [{name: getattr(one, name, None) for name in (*RANKS, *WORLD_SIZES)} for one in _nested(self._made)]
        if self._bound is not None and isinstance(args := self._bound.component.args, dict):
            with suppress(ValueError):  # A built-in type has no signature.
                taken = inspect.signature(type(self._made)).parameters
                offered = {} if self._is_live() else self._offered
                given.append({**{name: offered.get(name) for name in taken}, **args})
        for values in given:
            rank, world_size = _integer(values, RANKS), _integer(values, WORLD_SIZES)
            if rank is not None and world_size is not None and world_size > 1:
                return rank, world_size
        return None

    def shards(self, setting: Setting | None = None) -> int:
        if place := self.place():
            return place[1] if setting is None else setting.place(self.name, *place)[1]
        own = getattr(type(self._made), "is_sharded", Sampler.is_sharded)
        if own is not Sampler.is_sharded and own(self._made):
            return 2 if setting is None else setting.world_size
        return 1

    def identity(self, setting: Setting) -> Any:
        if self.is_listed():
            return self._listed()
        specs = []
        if self._bound is not None:
            component = self._bound.component
            for spec in filter(None, (component, self._bound.context.components.get(component.type))):
                args = spec.args
                if isinstance(args, dict):
                    args = {name: value for name, value in args.items() if name not in RANKS}
                specs.append(live.portable([spec.type, args]))
        shards = self.shards(setting)
        held = [_deciding(one, _DECIDING if shards > 1 else _DECIDING + _PER_SHARD) for one in _nested(self._made)]
        ours = [one for one in _nested(self._made) if isinstance(one, Sampler) and one.arguments]
        return [specs, held, [one.identity(setting) for one in ours], self.num_samples, shards]

    def plan(self, setting: Setting) -> Order | None:
        if self.child is not None:
            self.child.plan(setting)  # For its checks.
        length = self._length()
        if length is None:
            return None
        return Order(min(length, self.num_samples or length), lambda epoch, positions: positions % max(setting.size, 1))

    def stream(self, setting: Setting, epoch: int) -> Iterator[Any]:
        below = self.below(setting, epoch)
        key = hashing.key(self.key(setting), epoch)
        with self._blame():
            seed_globals(key)
            fresh = self._copy(setting.data.dataset)
            if isinstance(fresh, Sampler):
                fresh.child = None
            for one in _nested(fresh):
                if isinstance(one, Sampler):
                    one.dataset_size = below.length
                    if one.arguments:  # A built-in sampler that the user's wraps or extends.
                        one._seed = setting.seed
            self._prepare(fresh, epoch, hashing.key(key, self.identity(setting)))
            items = itertools.islice(fresh, self.num_samples or None)
        for number in itertools.count():
            with self._blame():
                seed_globals(hashing.key(key, number))
                chunk = self._pull(items, below.length)
            if not chunk:
                return
            if self.child is None:
                yield from chunk
            elif self.batches:
                yield from (below.at(epoch, np.array(batch)).tolist() for batch in chunk)
            else:
                yield from below.at(epoch, np.array(chunk)).tolist()

    def _is_live(self) -> bool:
        name = "" if self._bound is None else self._bound.component.type
        return name.startswith(live.PREFIX) and live.find(name) is self._made

    def _listed(self) -> list[Any]:
        if self.batches:
            return [self._batch(batch, LONGEST) for batch in self._made]
        return self._indices(self._made, LONGEST)

    def _length(self) -> int | None:
        if isinstance(self._made, Sized):
            with self._blame(), suppress(TypeError, NotImplementedError, ConfigError):
                return len(self._made)
        return None

    def _copy(self, dataset: Any = None) -> Any:
        if self.is_listed():
            return self._made
        shared = [dataset, *(getattr(one, name, None) for one in _nested(self._made) for name in DATASETS)]
        try:
            return copy.deepcopy(self._made, {id(one): one for one in shared})
        except TypeError:  # It holds a lock or an open file: share the attributes that do.
            for one in reversed(_nested(self._made)):
                for value in getattr(one, "__dict__", {}).values():
                    try:
                        copy.deepcopy(value, {id(kept): kept for kept in shared})
                    except TypeError:
                        shared.append(value)
            return copy.deepcopy(self._made, {id(one): one for one in shared})

    def _prepare(self, fresh: Any, epoch: int, key: int) -> None:
        """Move a copy to `epoch`. Its own generators would otherwise start every epoch from the same state."""
        nested = _nested(fresh)
        for depth, one in enumerate(nested):
            for name, value in getattr(one, "__dict__", {}).items():
                _reseed(value, hashing.key(key, depth, name))
        for one in reversed(nested):
            if hasattr(one, "set_epoch"):
                one.set_epoch(epoch)

    def _pull(self, items: Iterator[Any], size: int) -> list[Any]:
        if not self.batches:
            return self._indices(itertools.islice(items, _INDICES_A_CHUNK), size)
        # Each batch is read before the next is asked for, as some samplers refill one list.
        return [self._batch(batch, size) for batch in itertools.islice(items, _BATCHES_A_CHUNK)]

    def _batch(self, batch: Any, size: int) -> list[int]:
        if not isinstance(batch, Iterable):
            raise ConfigError(f"the batch_sampler {self.name} gave {batch!r:.80}, not a list; give it as `sampler`")
        indices = self._indices(itertools.islice(batch, limits.BATCH_SIZE + 1), size)
        limits.check(f"the size of a batch from {self.name}", len(indices), limits.BATCH_SIZE)
        if not indices:
            raise ConfigError(f"the batch_sampler {self.name} gave an empty batch")
        return indices

    def _indices(self, items: Iterable[Any], size: int) -> list[int]:
        indices = []
        for item in items:
            try:
                index = operator.index(item)
            except TypeError:
                hint = "; give a sampler of batches as `batch_sampler`" if isinstance(item, _LISTS) else ""
                raise ConfigError(f"the sampler {self.name} gave {item!r:.80}, not an integer{hint}") from None
            if not 0 <= index < size:
                raise ConfigError(f"the sampler {self.name} gave the index {index}, which is outside 0 to {size - 1}")
            indices.append(index)
        return indices

    @contextmanager
    def _blame(self) -> Iterator[None]:
        try:
            yield
        except DataServiceError:
            raise
        except (Exception, SystemExit) as error:  # User code may raise anything.
            message = f"the sampler {self.name} failed: {type(error).__name__}: {error}"
            raise ConfigError(message, traceback=traceback.format_exc()) from error
