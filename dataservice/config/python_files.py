"""Runs a Python config, which may import others by relative path, and names what it defines."""

import ast
import importlib
import importlib.util
import sys
import traceback
from collections.abc import Iterator
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from omegaconf import DictConfig

from dataservice.config.code import Code, imported_files
from dataservice.config.document import Document, Keys
from dataservice.config.lazy import plain
from dataservice.config.naming import import_path
from dataservice_client.errors import ConfigError

_ROOT = "_dataservice_config"


def _run(path: Path, source: bytes) -> ModuleType:
    """Run the file inside made-up packages, one for each folder above it, so that any `from ..x import y` works."""
    for name in [name for name in sys.modules if name.startswith(_ROOT)]:
        del sys.modules[name]
    for depth, folder in enumerate(reversed(path.parents)):
        package = ModuleSpec(_ROOT + "._" * depth, None, is_package=True)
        package.submodule_search_locations = [str(folder)]
        sys.modules[package.name] = importlib.util.module_from_spec(package)
    module = ModuleType(f"{package.name}.{path.stem.replace('.', '_')}")
    module.__file__, module.__package__ = str(path), package.name
    sys.modules[module.__name__] = module
    exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    return module


def _keys_of(target: ast.expr) -> Keys:
    if isinstance(target, ast.Attribute):
        return (*_keys_of(target.value), target.attr)
    if isinstance(target, ast.Subscript):
        return (*_keys_of(target.value), getattr(target.slice, "value", None))
    return (getattr(target, "id", None),)


def _lines(keys: Keys, node: ast.expr) -> Iterator[tuple[Keys, int]]:
    yield keys, node.lineno
    parts: list[tuple[Any, ast.expr]] = []
    if isinstance(node, ast.Call):
        parts = [(keyword.arg, keyword.value) for keyword in node.keywords]
    elif isinstance(node, ast.Dict):
        parts = [(getattr(key, "value", None), value) for key, value in zip(node.keys, node.values, strict=True)]
    elif isinstance(node, ast.List):
        parts = list(enumerate(node.elts))
    for key, part in parts:
        yield from _lines((*keys, key), part)


def read(path: Path, code: Code) -> Document:
    """Return the file's top-level mappings whose names do not start with an underscore."""
    code.activate(afresh=True)
    source = path.read_bytes()
    try:
        found = vars(_run(path, source))
        tree = {
            name: plain(value, resolve=False)
            for name, value in found.items()
            if isinstance(value, dict | DictConfig) and not name.startswith("_")
        }
    except SyntaxError as error:
        raise ConfigError(f"{error.filename or path}:{error.lineno}: {error.msg}") from None
    except (Exception, SystemExit) as error:  # User code may raise anything.
        own = {str(file) for file in (path, *imported_files())}
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename in own]
        place = f"{frames[-1].filename}:{frames[-1].lineno}" if frames else path
        cause = str(error).partition("\n")[0].replace(_ROOT + "._" * (len(path.parents) - 1), "")
        raise ConfigError(f"{place}: {type(error).__name__}: {cause}") from error
    document = Document(str(path), tree, files=[path, *imported_files()])
    for node in ast.parse(source).body:
        if isinstance(node, ast.Assign):
            document.places |= {keys: f"{path}:{line}" for keys, line in _lines(_keys_of(node.targets[0]), node.value)}
    return document


def name_of(target: Any, code: Code) -> str | None:
    """Return the path by which workers import `target`, or None if they cannot."""
    path = import_path(target)
    if path is None or not path.startswith(_ROOT):
        return path
    file = Path(sys.modules[target.__module__].__file__ or "")
    try:
        name = f"{file.relative_to(code.folders[0]).as_posix()}:{target.__qualname__}"
        # This fails for a file with relative imports, and finds another module if one has the file's name.
        return name if sys.modules[code.load(name).__module__].__file__ == str(file) else None
    except Exception:
        return None
