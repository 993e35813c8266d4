"""The flags that several commands share."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import click
from pydantic import ByteSize, TypeAdapter, ValidationError

F = TypeVar("F", bound=Callable[..., Any])


class Size(click.ParamType[int]):
    name = "size"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> int:
        try:
            size = int(TypeAdapter(ByteSize).validate_python(value))
        except ValidationError:
            self.fail(f"{value!r} is not a size such as 8GiB, 500MB or 0", param, ctx)
        if size > 1 << 45:
            self.fail(f"{value!r} is more than 32TiB", param, ctx)
        return size


class Root(click.ParamType[str]):
    name = "dir|url"

    def split_envvar_value(self, rv: str) -> Sequence[str]:
        return [
            root for part in rv.split(",") for root in ([part] if "://" in part else part.split(os.pathsep)) if root
        ]


FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
FOLDER = click.Path(file_okay=False, path_type=Path)


def flag(name: str, *names: str, **details: Any) -> Callable[[F], F]:
    """An option that is also the variable DATASERVICE_<FLAG>."""
    return click.option(name, *names, envvar="DATASERVICE_" + name[2:].upper().replace("-", "_"), **details)


target = click.argument(
    "target", metavar="[CONFIG|IMAGE_DIR]", required=False, type=click.Path(exists=True, path_type=Path)
)
overrides = flag("--set", "overrides", multiple=True, metavar="KEY=VALUE", help="Override a dotted key of the config.")
workers = flag("--workers", type=click.IntRange(1, 1024), help="The default pool's size.  [default: the usable CPUs]")
cache_size = flag("--cache-size", type=Size(), help="Of the sample cache; 0 turns it off.  [default: 3/4 of --memory]")
state_dir = flag(
    "--state-dir", type=FOLDER, help="Indexes and registered specs.  [default: ~/.local/state/dataservice]"
)
