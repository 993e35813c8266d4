"""What a `DataLoader` loads: specs in which the program's own objects stand by name."""

import contextlib
import os
import pickle
import time
import weakref
from collections.abc import Callable, Mapping, Sized
from pathlib import Path
from typing import Any

import numpy as np

from dataservice.config import live
from dataservice.config.context import Bound, Context, default_state_dir
from dataservice.config.registry import is_import_path
from dataservice.config.specs import Component, LoaderOptions, Spec, parse
from dataservice.engine.recipe import Dataset, Recipe, StreamRequest
from dataservice.seeding import preserved_globals
from dataservice.sources.base import Source
from dataservice.sources.user import UserSource
from dataservice_client.frameworks import keep_arrays

_COMPONENTS = ("dataset", "sampler", "batch_sampler", "collate_fn", "worker_init_fn")
_LISTS = ("transforms", "batch_transforms")


def is_spec(value: Any) -> bool:
    named = isinstance(value, Mapping) and ("type" in value or "_target_" in value)
    return named or isinstance(value, str | Component)


class KeepingArrays:
    """A collate function whose NumPy arrays reach the trainer as they are, as they do from torch."""

    def __init__(self, function: Callable[[Any], Any]) -> None:
        self.function = function

    def __call__(self, samples: Any) -> Any:
        return keep_arrays(self.function(samples))


class _Held:
    """Pickles as the name of an object that every fork of this process already has."""

    def __init__(self, value: Any) -> None:
        self._name = live.hold(value)
        weakref.finalize(self, live.release, self._name)

    def __reduce__(self) -> tuple[Any, ...]:
        return live.find, (self._name,)


def _release(objects: dict[str, Any]) -> None:
    for name in objects:
        live.release(name)


class Definition:
    """`given` holds `dataset` and loader options. `renamed` has the objects behind names from another process."""

    def __init__(self, given: Mapping[str, Any], base: Path, renamed: Mapping[str, Any] | None = None) -> None:
        self.objects: dict[str, Any] = {}
        weakref.finalize(self, _release, self.objects)
        self._renamed = renamed or {}
        self._specs = specs = dict(given)
        for name, value in given.items():
            if name in _COMPONENTS and (value is not None or name == "dataset"):
                specs[name] = self._component(value)
            elif name in _LISTS:
                several = [] if value is None else value if isinstance(value, list | tuple) else [value]
                specs[name] = [self._component(each) for each in several]
            elif isinstance(value, np.generic):
                specs[name] = value.item()
        self.options = parse(LoaderOptions, {name: value for name, value in specs.items() if name != "dataset"})
        self._bound = Bound(parse(Component, specs["dataset"], "dataset"), Context(default_state_dir(), base))
        self._open()

    def __reduce__(self) -> tuple[Any, ...]:
        return Definition, (self._specs, self._bound.context.base, self.objects)

    def replacing(self, name: str, value: Any) -> "Definition":
        return Definition({**self._specs, name: value}, self._bound.context.base)

    def _hold(self, value: Any) -> str:
        name = live.hold(value)
        self.objects[name] = value
        return name

    def _component(self, value: Any) -> Any:
        return self._plain(value, ours=True) if is_spec(value) else self._hold(value)

    def _plain(self, value: Any, *, ours: bool) -> Any:
        """Replace the objects in a spec. `ours` says that a built-in type takes them, which wants lists for arrays."""
        if isinstance(value, str) and value.startswith(live.PREFIX):
            return self._hold(self._renamed[value] if value in self._renamed else live.find(value))
        if isinstance(value, str | int | float | None):
            return value
        if isinstance(value, Mapping | Spec):
            fields = dict(value)
            if kind := fields.get("type") or fields.get("_target_"):
                ours = isinstance(kind, str) and not is_import_path(kind) and not kind.startswith(live.PREFIX)
            return {
                name: self._plain(item, ours=ours and name not in ("dataset", "datasets"))
                for name, item in fields.items()
            }
        if isinstance(value, list | tuple):
            return [self._plain(item, ours=ours) for item in value]
        if ours and (hasattr(value, "tolist") or isinstance(value, range)):
            return list(value) if isinstance(value, range) else value.tolist()
        return os.fspath(value) if isinstance(value, os.PathLike) else self._hold(value)

    def _open(self) -> None:
        began = time.monotonic()
        with preserved_globals():
            self.source = source = Source.build(self._bound)
        # Workers would construct a user's dataset again, and digest it again; they inherit this one instead.
        self._sent = _Held(source) if isinstance(source, UserSource) else source
        self._dataset = Dataset(
            name=type(source.dataset if isinstance(source, UserSource) else source).__name__,
            source=pickle.dumps(self._sent),
            code=self._bound.context.code,
            fingerprint=source.fingerprint,
            version=source.version,
            length=source.length if isinstance(source, UserSource) else len(source),
            classes=source.classes,
            histogram=None,
            seconds=time.monotonic() - began,
        )

    def refresh(self) -> None:
        """Take note of what the program has done to its dataset."""
        if live.is_in(self._bound.identity()):
            self._open()

    def sizes(self) -> list[int | None]:
        """The lengths of the program's objects: a cheap sign that the loader's own may have changed."""
        return [_size(value) for value in self.objects.values()]

    def recipe(self, request: StreamRequest) -> Recipe:
        contexts = dict.fromkeys(LoaderOptions.model_fields, self._bound.context)
        return Recipe.of(self._dataset, self.options, contexts, request, objects=True)


def _size(value: Any) -> int | None:
    with contextlib.suppress(Exception):  # Opening the loader reports a `__len__` that ought to have worked.
        return len(value) if isinstance(value, Sized) else None
    return None
