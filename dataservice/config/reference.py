"""Describes the built-in components from their signatures and docstrings. Run it to print docs/components.md."""

import inspect
import json
import pkgutil

from dataservice.config.builtin import BUILTIN, Kind
from dataservice.config.registry import parameters

_TITLES: dict[Kind, str] = {
    "dataset": "Datasets",
    "sampler": "Samplers",
    "transform": "Transforms",
    "batch_transform": "Batch transforms",
    "collate_fn": "Collate functions",
}
_INTRODUCTION = """\
# Components

Write each as `{type: Name, args: {...}}`, or import its class from `dataservice`. Arguments with no default are
required. This page is generated from the registry."""


def _entry(name: str, cls: type) -> str:
    arguments = [
        each.name if each.default is each.empty else f"{each.name}={json.dumps(each.default, default=str)}"
        for each, _ in parameters(cls).values()
    ]
    return f"### {name}\n\n`{name}({', '.join(arguments)})`\n\n{inspect.getdoc(cls)}"


def page() -> str:
    parts = [_INTRODUCTION]
    for kind, title in _TITLES.items():
        parts += [f"## {title}", *(_entry(name, pkgutil.resolve_name(path)) for name, path in BUILTIN[kind].items())]
    return "\n\n".join(parts)


if __name__ == "__main__":
    print(page())
