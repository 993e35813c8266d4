"""Finds the mistakes in a config that need no data opened, while their lines are still known."""

import functools
import pkgutil
import typing
from collections.abc import Collection
from typing import Any

from pydantic import ValidationError

from dataservice.config import live, registry
from dataservice.config.builtin import BUILTIN, Kind
from dataservice.config.document import Document, Keys
from dataservice.config.specs import Component, Config, LoaderOptions, explain, unknown
from dataservice_client.errors import ConfigError

_KINDS: dict[str, Kind] = {
    "sampler": "sampler",
    "batch_sampler": "sampler",
    "transforms": "transform",
    "pre_processes": "transform",
    "collate_fn": "collate_fn",
    "batch_transforms": "batch_transform",
    "worker_init_fn": "worker_init_fn",
}


def _refusal(document: Document, error: ValidationError, keys: Keys = ()) -> ConfigError:
    first = error.errors()[0]
    at = (*keys, *first["loc"])
    if first["type"] == "value_error" and isinstance(first["input"], dict):
        at += tuple(name for name in first["input"] if f"unknown key {name!r}" in first["msg"])
        if not at:  # The whole config's own check starts its message with the field.
            at = tuple(first["msg"].removeprefix("Value error, ").partition(":")[0].split("."))
    return ConfigError(f"{document.place(at)}: {explain([first], *map(str, keys))}")


@functools.cache
def _nested_kind(cls: type, name: str) -> Kind | None:
    """Return the kind of component that a parameter takes, alone or inside a list or a union."""
    pending = [typing.get_type_hints(cls.__init__)[name]]  # type: ignore[misc]
    for hint in pending:
        if isinstance(hint, type) and not typing.get_args(hint) and issubclass(hint, registry.Part):
            return hint.kind
        if hint is Component:
            return _KINDS.get(name)
        pending += typing.get_args(hint)
    return None


def check_component(document: Document, keys: Keys, kind: Kind, value: Any, names: Collection[str] | None) -> None:
    """Check a component, or a list of them. `names` are the types that the config adds; None lets any pass."""
    if isinstance(value, list):
        for number, item in enumerate(value):
            check_component(document, (*keys, number), kind, item, names)
        return
    if value is None or (kind == "dataset" and isinstance(value, str) and len(keys) > 2):
        return
    try:
        component = Component.model_validate(value)
    except ValidationError as error:
        raise _refusal(document, error, keys) from None
    if component.type in (names or ()):
        return
    if not (short := registry.builtin_name(kind, component.type)):
        code = registry.is_import_path(component.type) or component.type.startswith(live.PREFIX)
        if not code and names is not None and component.type not in registry.plugins():
            cause = unknown(f"{kind} type", component.type, [*BUILTIN[kind], *names, *registry.plugins()])
            raise document.mistake((*keys, "type") if "type" in value else keys, cause)
        return
    cls = pkgutil.resolve_name(BUILTIN[kind][short])
    known, inside = registry.parameters(cls), (*keys, "args") if isinstance(value, dict) and "args" in value else keys
    for name, argument in component.args.items() if isinstance(component.args, dict) else ():
        if name not in known:
            raise document.mistake((*inside, name), f"{short}: {unknown('argument', name, known)}")
        if nested := _nested_kind(cls, name):
            check_component(document, (*inside, name), nested, argument, names)
        elif kind != "sampler" or name not in ("dataset", "data_source"):
            try:
                known[name][1].validate_python((argument,))
            except ValidationError as error:
                raise document.mistake((*inside, name), explain({**one, "loc": ()} for one in error.errors())) from None


def checked(document: Document, tree: dict[str, Any]) -> Config:
    try:
        config = Config.model_validate(tree)
    except ValidationError as error:
        raise _refusal(document, error) from None
    for name, dataset in tree.get("datasets", {}).items():
        check_component(document, ("datasets", name), "dataset", dataset, config.components)
    for name, loader in tree.get("loaders", {}).items():
        for option in loader.keys() & LoaderOptions.model_fields.keys() & _KINDS.keys():
            check_component(document, ("loaders", name, option), _KINDS[option], loader[option], config.components)
    return config
