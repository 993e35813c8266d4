"""Packs a config and the user's modules for other machines. Data is not packed: every node reads it in place."""

import json
import os
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from dataservice.config.files import Loaded

CONFIG = "dataservice-config.json"


def _modules(folder: Path, *, barren: bool = False) -> Iterator[Path]:
    """Yield what could be imported from `folder`. Two levels with no module are taken for data, and not searched."""
    entries = [entry for entry in os.scandir(folder) if not entry.name.startswith(".")]
    modules = [Path(entry.path) for entry in entries if entry.name.endswith(".py") and entry.is_file()]
    yield from modules
    for entry in entries if modules or not barren else ():
        importable = entry.name.isidentifier() and entry.is_dir() and os.access(entry, os.R_OK | os.X_OK)
        loops = entry.is_symlink() and folder.resolve().is_relative_to(os.path.realpath(entry))
        if importable and not loops and not os.path.exists(os.path.join(entry, "pyvenv.cfg")):
            yield from _modules(Path(entry.path), barren=not modules)


def pack(loaded: Loaded, into: Path) -> None:
    """Write the config as it was resolved here, so that every replica has the same, with paths still rooted here."""
    into.mkdir(parents=True, exist_ok=True)
    for folder in reversed([folder for folder in loaded.folders if folder.is_dir()]):  # The first wins an import.
        for module in _modules(folder):
            copy = into / module.relative_to(folder)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(module, copy)
    tree = loaded.config.model_dump(exclude_unset=True)
    escaped = json.dumps(tree).replace("${", r"\\${")
    (into / CONFIG).write_text(json.dumps({**json.loads(escaped), "project_root": str(loaded.base)}))


def unpack(packed: Path, into: Path, originals: Sequence[Path]) -> Path:
    """Return the config of a private copy. Where this node has the original folders, their other files are linked in.

    So a module that opens a file beside itself finds it, as it did at home.
    """
    shutil.copytree(packed, into)
    for place in [Path(folder).relative_to(into) for folder, _, _ in os.walk(into)]:
        for original in (each / place for each in originals):
            for name in os.listdir(original) if original.is_dir() else ():
                if not os.path.lexists(into / place / name):
                    (into / place / name).symlink_to(original / name)
    return into / CONFIG
