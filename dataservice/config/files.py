"""Turns what `dataservice serve` is given, a config file or a folder of images or nothing, into a `Config`."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from dataservice.config import references, yaml_files
from dataservice.config.document import Document
from dataservice.config.overrides import Override
from dataservice.config.specs import Config, explain
from dataservice_client.errors import ConfigError


@dataclass(frozen=True)
class Loaded:
    config: Config
    base: Path
    """Relative paths in the specs start here."""
    folders: tuple[Path, ...]
    """Where the user's modules are imported from."""
    files: tuple[Path, ...]
    """Every file that was read."""


def _demo() -> dict[str, Any]:
    augmentation = [{"type": "RandomResizedCrop", "args": {"size": 32}}, {"type": "RandomHorizontalFlip"}]
    return {
        "datasets": {"demo": {"type": "Demo"}},
        "loaders": {"demo-train": {"dataset": "demo", "batch_size": 32, "shuffle": True, "transforms": augmentation}},
    }


def _images(folder: Path) -> dict[str, Any]:
    for _, folders, names in os.walk(folder, followlinks=True):
        folders[:] = [name for name in folders if not name.startswith(".")]
        if any(not name.startswith(".") for name in names):
            break
    else:
        raise ConfigError(f"{folder} holds no files; give a folder of images, flat or by class, or a config file")
    crop = [{"type": "Resize", "args": {"size": 256}}, {"type": "CenterCrop", "args": {"size": 224}}]
    return {
        "datasets": {"images": {"type": "ImageFolder", "args": {"root": str(folder).replace("${", r"\${")}}},
        "loaders": {"images-224": {"dataset": "images", "batch_size": 32, "transforms": crop}},
    }


def load(target: Path | None, overrides: Sequence[str] = ()) -> Loaded:
    """Read a config, a folder of images, or with None the demo. Mistakes are one-line `ConfigError`s."""
    changes = [Override.parse(text) for text in overrides]
    base, folders = Path.cwd(), ()
    if target is None:
        document = Document("the demo", _demo())
    elif (target := Path(os.path.abspath(target))).is_dir():
        document = Document(str(target), _images(target))
    else:
        document = yaml_files.with_bases(yaml_files.read_one(target), target.parent.parent)
        base, folders = target.parent, (target.parent,)
    for change in changes:
        change.apply(document)
    tree = {name: references.resolved(document, name) or {} for name in document.tree}
    try:
        config = Config.model_validate(tree)
    except ValidationError as error:
        first = error.errors()[0]
        raise ConfigError(f"{document.place(first['loc'])}: {explain([first])}") from None
    return Loaded(config, base, folders, tuple(document.files))
