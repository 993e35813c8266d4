"""Turns what `dataservice serve` is given, a config file or a folder of images or nothing, into a `Config`."""

import copy
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from dataservice.config import dbnet, libai, references, yaml_files
from dataservice.config.builder_specs import PROCESS_OPTIONS
from dataservice.config.checks import checked
from dataservice.config.code import Code
from dataservice.config.document import SECTIONS, Document, Keys
from dataservice.config.naming import as_spec
from dataservice.config.overrides import Override
from dataservice.config.specs import Config, unknown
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
    augmentation = [{"type": "RandomResizedCrop", "args": {"size": 48}}, {"type": "RandomHorizontalFlip"}]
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


def _project_root(document: Document, changes: list[Override]) -> Path | None:
    given = [document.tree.get("project_root"), *(one.value for one in changes if one.keys == ("project_root",))][-1]
    return None if given is None else Path(os.path.abspath(document.files[0].parent / os.path.expanduser(str(given))))


def _read(path: Path, changes: list[Override]) -> tuple[Document, Path, Code]:
    """Return what a file says, where its relative paths start, and where its code lies."""
    suffix, folder = path.suffix.lower(), path.parent
    if not path.is_file():
        raise ConfigError(f"{path} does not exist; give a config file or a folder of images")
    if suffix == ".py":
        from dataservice.config import python_files

        code = Code((str(folder),))
        document = python_files.read(path, code)
        return document, _project_root(document, changes) or folder, code
    if suffix not in (".yaml", ".yml", ".json"):
        raise ConfigError(f"{path} is not a config: its name must end in .yaml, .yml, .json or .py")
    document = yaml_files.read_one(path)
    root = _project_root(document, changes)
    document = yaml_files.with_bases(document, root or folder.parent)
    base = root or (folder.parent if dbnet.is_dbnet(document.tree) else folder)
    return document, base, Code(tuple(dict.fromkeys(map(str, (folder, base)))))


def _is_foreign(document: Document) -> bool:
    return "dataloader" in document.tree or dbnet.is_dbnet(document.tree) or document.title.endswith(".py")


def _names_translated_part(document: Document, change: Override) -> bool:
    """Whether an override names a loader or a dataset that exists only once the config is in our own form."""
    section, written = change.keys[0], document.tree.get(change.keys[0])
    if change.adds or section not in ("datasets", "loaders") or len(change.keys) < 2:
        return False
    rest = ".".join(change.keys[1:]) + "."
    return not isinstance(written, dict) or not any(rest.startswith(f"{name}.") for name in written)


def _own_form(document: Document, code: Code) -> dict[str, Any]:
    """Return the four sections of a config in JSON values, with LiBai's and DBNet's loaders among them."""

    def part(name: str) -> Any:
        value = references.resolved(document, name) if name in document.tree else None
        if document.title.endswith(".py"):
            from dataservice.config.python_files import name_of

            return as_spec(value, lambda target: name_of(target, code))
        return as_spec(value) if name == "dataloader" else value

    if not _is_foreign(document):
        used = {*SECTIONS, "project_root", *document.aliased, *references.referenced(document)}
        for name in document.tree:
            if name not in used and not str(name).startswith(("x-", "_")):
                raise document.mistake((name,), unknown("key", name, SECTIONS))
    tree = {}
    for name in SECTIONS:
        if not isinstance(section := part(name) or {}, dict):
            raise document.mistake((name,), f"give a mapping from names, not {type(section).__name__}")
        tree[name] = {str(key): value for key, value in section.items()}
    foreign: list[tuple[str, Keys, dict[str, Any]]] = []
    if "dataloader" in document.tree:
        foreign += libai.loaders(document, part("dataloader"), code)
    if dbnet.is_dbnet(document.tree):
        foreign += dbnet.loaders(document, part("dataset"))
    for name, keys, spec in foreign:
        if name in tree["loaders"]:
            raise document.mistake(keys, f"there is already a loader named {name!r}")
        # Copied, so that an override of one part of a three-way split leaves the others alone.
        tree["loaders"][name] = copy.deepcopy({key: spec[key] for key in spec if key not in PROCESS_OPTIONS})
        document.moves["loaders", name] = keys
    return tree


def _hoist(document: Document) -> None:
    """Give each dataset that is written inside a loader a name of its own."""
    datasets = document.tree["datasets"]
    for name, loader in document.tree["loaders"].items():
        dataset = loader.get("dataset") if isinstance(loader, dict) else None
        if type(dataset) is int:
            loader["dataset"] = str(dataset)
        elif isinstance(dataset, dict) or (isinstance(dataset, str) and ":" in dataset):
            if (own := f"{name}-data") in datasets:
                raise document.mistake(("loaders", name, "dataset"), f"this needs the name {own!r}, which is taken")
            datasets[own], loader["dataset"] = dataset, own
            document.moves["datasets", own] = ("loaders", name, "dataset")


def load(target: Path | None, overrides: Sequence[str] = ()) -> Loaded:
    """Read a config, a folder of images, or with None the demo. Mistakes are one-line `ConfigError`s."""
    changes = [Override.parse(text) for text in overrides]
    base, code = Path.cwd(), Code()
    try:
        if target is None:
            document = Document("the demo", _demo())
        elif (target := Path(os.path.abspath(os.path.expanduser(target)))).is_dir():
            document = Document(str(target), _images(target))
        else:
            document, base, code = _read(target, changes)
    except OSError as error:
        raise ConfigError(f"cannot read {error.filename}: {error.strerror}") from None
    later = []
    for change in changes:
        if _names_translated_part(document, change):
            later.append(change)
        else:
            change.apply(document, code)
    served = replace(document, tree=_own_form(document, code))
    for change in later:
        _hoist(served)
        value = references.resolved(replace(document, tree={**document.tree, "--set": change.value}), "--set")
        replace(change, value=value).apply(served, code)
    _hoist(served)
    if not any(served.tree.values()) and document.title.endswith(".py"):
        raise document.mistake((), "it defines no `dataloader`, `datasets` or `loaders` to serve")
    config = checked(served, served.tree)
    return Loaded(config, base, tuple(map(Path, code.folders)), tuple(dict.fromkeys(document.files)))
