"""A config as written: plain values, with the file and line that each came from."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dataservice_client.errors import ConfigError

Keys = tuple[Any, ...]
SECTIONS = ("datasets", "loaders", "pools", "components")


def dotted(keys: Keys) -> str:
    return ".".join(map(str, keys))


def walk(value: Any, keys: Keys = ()) -> Iterator[tuple[Keys, Any]]:
    """Yield `value` and everything inside it, parents first."""
    yield keys, value
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from walk(item, (*keys, key))


def merged(old: Any, new: Any) -> Any:
    """Mappings merge key by key; lists and scalars replace, and so does a component of another type."""
    if not isinstance(old, dict) or not isinstance(new, dict):
        return new
    if old.keys() == {"type", "args"} and new.get("type", old["type"]) != old["type"]:
        return new
    return {**old, **{key: merged(old.get(key), value) for key, value in new.items()}}


@dataclass
class Document:
    title: str
    tree: dict[Any, Any] = field(default_factory=dict)
    places: dict[Keys, str] = field(default_factory=dict)
    files: list[Path] = field(default_factory=list)
    aliased: set[Any] = field(default_factory=set)
    """The top-level keys that hold a YAML anchor in use."""
    moves: dict[Keys, Keys] = field(default_factory=dict)
    """For each part that translation moved, where the user wrote it."""

    def absorb(self, later: "Document") -> None:
        self.tree = merged(self.tree, later.tree)
        self.places |= later.places
        self.files += later.files
        self.aliased |= later.aliased

    def place(self, keys: Keys) -> str:
        """Return the file and line, or the override, that wrote `keys` or its nearest parent."""
        for end in range(len(keys), 0, -1):
            if keys[:end] in self.places:
                return self.places[keys[:end]]
            if self.moves.get(keys[:end], keys[:end]) != keys[:end]:
                return self.place(self.moves[keys[:end]] + keys[end:])
        return self.title

    def mistake(self, keys: Keys, cause: str) -> ConfigError:
        return ConfigError(f"{self.place(keys)}: {dotted(keys)}: {cause}" if keys else f"{self.title}: {cause}")
