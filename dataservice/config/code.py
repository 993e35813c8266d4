"""Loads users' code from a snapshot, so that an edit reaches new streams only."""

import importlib
import os
import pkgutil
import site
import sys
import sysconfig
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from dataservice.hashing import digest

_INSTALLED = tuple({sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages()})
_OURS = ("dataservice", "dataservice_client", "__main__")


def _is_users(name: str, path: str | None) -> bool:
    return bool(path and path.endswith(".py") and not path.startswith(_INSTALLED) and name.split(".")[0] not in _OURS)


class _Loader(SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType:
        # Never bytecode: it is judged fresh by the second, which misses a quick edit.
        if self.path not in _finder.texts:
            _finder.texts[self.path] = self.get_data(self.path)
        return compile(_finder.texts[self.path], self.path, "exec", dont_inherit=True)


class _Finder:
    """Serves users' modules from `texts`, and adds to it those that it has to read from disk."""

    def __init__(self) -> None:
        self.texts: dict[str, bytes] = {}

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path)
        if spec is None or spec.origin is None or not _is_users(name, spec.origin):
            return None
        spec.loader = _Loader(name, spec.origin)
        return spec

    def forget(self) -> None:
        """Drop users' modules. Objects made from them live on, with the code that they were made from."""
        for name, module in list(sys.modules.items()):
            if isinstance(vars(module).get("__loader__") if isinstance(module, ModuleType) else None, _Loader):
                del sys.modules[name]
        self.texts = {}
        importlib.invalidate_caches()


_finder = _Finder()


@dataclass(frozen=True)
class Code:
    """The text of users' modules by path, and the folders that they are imported from.

    With no folders, imports are left to Python: that suits a program's own live objects.
    """

    folders: tuple[str, ...] = ()
    texts: Mapping[str, bytes] = field(default_factory=dict)

    @cached_property
    def version(self) -> str:
        return digest(sorted(digest(text) for text in self.texts.values()))

    def activate(self, *, afresh: bool = False) -> None:
        """Make this process import users' modules from this snapshot.

        Modules are imported anew only if one was edited, since importing may register names that cannot be reused.
        """
        if not self.folders:
            return
        if afresh or any(_finder.texts.get(path, text) != text for path, text in self.texts.items()):
            _finder.forget()
        _finder.texts.update(self.texts)
        sys.path[:0] = [folder for folder in self.folders if folder not in sys.path]
        if _finder not in sys.meta_path:
            sys.meta_path.insert(sys.meta_path.index(PathFinder), _finder)

    def load(self, target: str) -> Any:
        """Import `module.name`, `module:name` or `file.py:name`, where the file lies in one of the folders."""
        self.activate()
        module, colon, name = target.rpartition(":")
        if colon and module.endswith(".py"):
            target = f"{'.'.join(Path(os.path.normpath(module)).with_suffix('').parts)}:{name}"
        return pkgutil.resolve_name(target)

    def capture(self, targets: Iterable[str]) -> "Code":
        """Import `targets` from disk as it is now, and return the snapshot of all that this read."""
        fresh = Code(self.folders)
        fresh.activate(afresh=any(not os.path.exists(p) or Path(p).read_bytes() != t for p, t in _finder.texts.items()))
        for target in targets:
            fresh.load(target)
        return Code(self.folders, dict(_finder.texts) if self.folders else {})


def imported_files() -> list[Path]:
    """The users' modules that this process has read."""
    return [Path(path) for path in _finder.texts]
