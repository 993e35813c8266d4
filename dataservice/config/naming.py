"""Turns the Python objects in a config into JSON values: import paths where they have one, else live objects."""

import enum
import inspect
import pkgutil
import sys
from collections.abc import Callable
from pathlib import Path, PurePath
from typing import Any

import numpy as np

from dataservice.config import live
from dataservice.config.builtin import BUILTIN, Kind
from dataservice.config.registry import builtin_name, is_import_path

Namer = Callable[[Any], str | None]


def builtin(target: Any) -> tuple[Kind, str] | None:
    """Return the kind and name of the built-in type that a class or a name means, under LiBai's path too."""
    if inspect.isclass(target) and target.__module__.startswith("dataservice."):
        target = target.__name__
    if not isinstance(target, str):
        return None
    target = target.removeprefix("libai.data.samplers.")
    return next(((kind, name) for kind in BUILTIN if (name := builtin_name(kind, target))), None)


def import_path(target: Any) -> str | None:
    module, name = getattr(target, "__module__", None), getattr(target, "__qualname__", None)
    try:
        found = module in sys.modules and pkgutil.resolve_name(f"{module}:{name}") == target
    except (AttributeError, ValueError):
        return None
    return f"{module}:{name}" if found else None


def target_key(value: Any) -> str | None:
    """Return the key under which a component's spec names its type, or None if `value` is no such spec."""
    if not isinstance(value, dict):
        return None
    return (
        "_target_" if "_target_" in value else "type" if "type" in value and value.keys() <= {"type", "args"} else None
    )


def call(target: Callable[[], Any]) -> Any:
    """A live class with no arguments would be taken for the operation itself, so its spec names this."""
    return target()


def path_of(text: str) -> Path:
    return Path(text)


def as_spec(value: Any, name_of: Namer = import_path, *, users: bool = False, key: Any = None) -> Any:
    """Return `value` in JSON values. `users` says that a user's class will get it, and may need its exact type."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if type(value) in (list, tuple):
        return [as_spec(item, name_of, users=users) for item in value]
    if type(value) is dict:
        spec = dict(value)
        if (field := target_key(value)) and (not users or field == "_target_" or callable(value[field])):
            target = value[field]
            if ours := builtin(target):
                spec[field] = ours[1]
            elif callable(target):
                spec[field] = name_of(target) or live.hold(target)
            name = str(spec[field])
            users = not name.startswith(("dataservice.", "libai.")) and (is_import_path(name) or ":" in name)
            if name.startswith(live.PREFIX) and callable(target):
                args = spec.get("args") or {} if field == "type" else {k: v for k, v in spec.items() if k[:1] != "_"}
                if not args and key not in ("sampler", "batch_sampler", "child"):
                    return {"_target_": f"{__name__}:call", "target": name}
                spec = {"_target_": name, **args} if isinstance(args, dict) else spec
        return {name: as_spec(item, name_of, users=users, key=name) for name, item in spec.items()}
    if isinstance(value, Path) and users:
        return {"_target_": f"{__name__}:path_of", "text": str(value)}
    if not users:
        if isinstance(value, PurePath):
            return str(value)
        if isinstance(value, enum.Enum):
            return as_spec(value.value, name_of)
        if isinstance(value, range | np.ndarray | np.generic) and key != "dataset":
            return list(value) if isinstance(value, range) else value.tolist()
        if ours := builtin(value):
            return ours[1]
    return live.hold(value)
