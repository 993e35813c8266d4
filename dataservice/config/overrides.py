"""`--set dotted.key=value`."""

import re
from dataclasses import dataclass
from typing import Any, Self

from dataservice.config import yaml_files
from dataservice.config.document import SECTIONS, Document, Keys, dotted, merged, walk
from dataservice.config.specs import unknown
from dataservice_client.errors import ConfigError

# Quoted text and references pass as they are; the third kind is the colon of Hydra's `{key:value}`.
_TOKENS = re.compile(r"""("[^"]*"|'[^']*')|(\$\{[^{}]*\})|([{,]\s*[A-Za-z_]\w*:)(?![\s/])""")


def _value(text: str, title: str) -> Any:
    if text.startswith(("[", "{")):
        text = _TOKENS.sub(lambda found: found[1] or (f"'{found[2]}'" if found[2] else f"{found[3]} "), text)
    elif not text.startswith(("'", '"')) and not re.fullmatch(r"[-+]?[\w.][\w.+-]*", text):
        return text
    return yaml_files.parse(text, Document(title))


@dataclass(frozen=True)
class Override:
    title: str
    keys: tuple[str, ...]
    value: Any
    adds: bool

    @classmethod
    def parse(cls, text: str) -> Self:
        title = f"--set {text}"
        key, equals, value = text.partition("=")
        keys = tuple(re.sub(r"\[(-?\d+)\]", r".\1", key.strip().lstrip("+")).split("."))
        if not equals or not all(keys):
            raise ConfigError(f"{title}: write dotted.key=value")
        return cls(title, keys, _value(value.strip(), title), key.startswith("+"))

    def apply(self, document: Document) -> None:
        """Set the value. A key may be new only after `+`, or where a later check knows all the valid keys."""
        holder: Any = document.tree
        done: Keys = ()
        rest = self.keys
        while True:
            key, rest = self._next_key(document, holder, done, rest)
            done = (*done, key)
            old = holder.get(key) if isinstance(holder, dict) else holder[key]
            if not rest:
                break
            if old is None:
                holder[key] = {}
                document.places[done] = self.title
            elif isinstance(old, str) and rest[0] == "args" and done[-1] != "dataset" and "${" not in old:
                holder[key] = {"type": old}
            elif not isinstance(old, dict | list):
                raise ConfigError(f"{self.title}: {dotted(done)} is {old!r}, which has no part {rest[0]!r}")
            holder = holder[key]
        if isinstance(old, dict) and isinstance(self.value, dict):
            for name, value in self.value.items():
                self._next_key(document, old, done, (str(name),))
                document.places |= {keys: self.title for keys, _ in walk(value, (*done, name))}
        else:
            document.places |= {keys: self.title for keys, _ in walk(self.value, done)}
        holder[key] = merged(old, self.value)

    def _next_key(
        self, document: Document, holder: Any, done: Keys, rest: tuple[str, ...]
    ) -> tuple[Any, tuple[str, ...]]:
        if isinstance(holder, list):
            if not re.fullmatch(r"-?[0-9]{1,18}", rest[0]) or not -len(holder) <= int(rest[0]) < len(holder):
                raise ConfigError(
                    f"{self.title}: {dotted(done)} is a list of {len(holder)}, numbered from 0; it has no {rest[0]!r}"
                )
            return int(rest[0]) % len(holder), rest[1:]
        names = {str(key): key for key in holder}
        for end in range(len(rest), 0, -1):  # Names may hold dots.
            if (name := ".".join(rest[:end])) in names:
                return names[name], rest[end:]
        if self.adds or _is_checked_later((*done, rest[0])):
            return rest[0], rest[1:]
        elsewhere = [keys for keys, _ in walk(document.tree) if keys[-len(rest) :] == rest]
        cause = f"did you mean {dotted(elsewhere[0])}?" if elsewhere else None
        cause = f"unknown key {rest[0]!r}; {cause}" if cause else unknown("key", rest[0], names)
        raise ConfigError(f"{self.title}: {cause} (a leading + adds a new one)")


def _is_checked_later(keys: Keys) -> bool:
    if keys[0] not in (*SECTIONS, "dataloader", "dataset"):
        return keys == ("project_root",)
    if len(keys) <= 2:
        return keys in [("pools", "default"), *((name,) for name in SECTIONS)]
    # The check knows a component's arguments, but not the keys of a mapping inside one.
    return "args" not in keys[:-2] or keys[-2] == "args" or isinstance(keys[-2], int)
