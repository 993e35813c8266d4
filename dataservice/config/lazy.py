"""Calls that are written down now, edited, and made later."""

import dataclasses
import os
import pkgutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from omegaconf import AnyNode, DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from dataservice.config import registry
from dataservice.config.builder_specs import builder_name
from dataservice.config.builtin import BUILTIN
from dataservice.config.context import Bound, Context, default_state_dir
from dataservice.config.naming import as_spec, builtin, target_key
from dataservice.config.specs import Component, parse
from dataservice_client.errors import ConfigError, DataServiceError

_ANY_OBJECT = {"allow_objects": True}


def editable(tree: dict[Any, Any]) -> DictConfig:
    return DictConfig(_kept_whole(tree), flags=_ANY_OBJECT)


def _kept_whole(value: Any) -> Any:
    """Stop OmegaConf from taking dataclasses apart."""
    if type(value) is dict:
        return {name: _kept_whole(item) for name, item in value.items()}
    if type(value) in (list, tuple):
        return [_kept_whole(item) for item in value]
    whole = dataclasses.is_dataclass(value) or hasattr(value, "__attrs_attrs__")
    return AnyNode(value, flags=_ANY_OBJECT) if whole else value


def plain(value: Any, *, resolve: bool = True) -> Any:
    """Return a copy of `value` in plain dicts and lists. Other objects are shared."""
    if OmegaConf.is_config(value):
        try:
            return plain(OmegaConf.to_container(value, resolve=resolve, throw_on_missing=resolve))
        except OmegaConfBaseException as error:
            raise ConfigError(f"{error.full_key}: {str(error).splitlines()[0]}") from None
    if type(value) is dict:
        return {name: plain(item, resolve=resolve) for name, item in value.items()}
    return [plain(item, resolve=resolve) for item in value] if type(value) in (list, tuple) else value


class LazyCall:
    """`LazyCall(target)(**keywords)` calls nothing: it returns an editable mapping of the keywords and `_target_`.

    `instantiate` makes the call, and `dataservice serve` takes such mappings from a Python config.
    """

    def __init__(self, target: Any) -> None:
        if not callable(target) and not isinstance(target, str | Mapping):
            raise TypeError(f"LazyCall takes a callable or its name, not {target!r}")
        self._target = target

    def __call__(self, **keywords: Any) -> Any:
        return editable({**keywords, "_target_": self._target})


def instantiate(config: Any, *, base: str | os.PathLike[str] = ".") -> Any:
    """Make every lazy call in `config`, innermost first. The relative paths of built-in types start at `base`."""
    return _made(plain(config), Context(default_state_dir(), Path(base).absolute()))


def _made(value: Any, context: Context) -> Any:
    if type(value) is list:
        return [_made(item, context) for item in value]
    if type(value) is not dict:
        return value
    field = target_key(value)
    if field is None or (field == "type" and not builtin(value[field]) and not registry.is_nested_component(value)):
        return {name: _made(item, context) for name, item in value.items()}
    target = _made(value[field], context) if isinstance(value[field], dict) else value[field]
    if (ours := builtin(target)) and ours[0] != "sampler":
        return registry.create(ours[0], Bound(parse(Component, as_spec(value)), context))
    args = parse(Component, {**value, field: "unnamed"}).args
    try:
        if (builder := builder_name(target)) and isinstance(args, dict):
            # The builder fills in its sampler, and workers make its dataset.
            return pkgutil.resolve_name(f"dataservice.builders:{builder}")(**{"base": context.base, **args})
        if isinstance(target, str):
            target = context.code.load(BUILTIN[ours[0]][ours[1]] if ours else target)
        args = _made(args, context) if value.get("_recursive_", True) else args
        return target(args) if isinstance(args, list) else target(**args)
    except DataServiceError:
        raise
    except Exception as error:  # User code may raise anything.
        name = getattr(target, "__qualname__", target)
        raise ConfigError(f"cannot call {name}: {type(error).__name__}: {error}") from error
