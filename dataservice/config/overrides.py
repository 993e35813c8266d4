"""`--set dotted.key=value`."""

import inspect
import re
from dataclasses import dataclass, replace
from typing import Any, Self

from dataservice.config import yaml_files
from dataservice.config.builder_specs import builder_name
from dataservice.config.code import Code
from dataservice.config.document import SECTIONS, Document, Keys, dotted, merged, walk
from dataservice.config.naming import builtin, target_key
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

    def apply(self, document: Document, code: Code) -> None:
        """Set the value. A key may be new only after `+`, or if it is a valid one that the config leaves out."""
        holders: list[Any] = [document.tree]
        done: Keys = ()
        rest = self.keys
        while True:
            key, rest = self._next_key(document, holders, done, rest, code)
            holder, done = holders[-1], (*done, key)
            old = holder.get(key) if isinstance(holder, dict) else holder[key]
            if not rest:
                break
            if old is None:
                holder[key] = {}
                document.places[done] = self.title
            elif isinstance(old, str) and rest[0] == "args" and key != "dataset" and "${" not in old:
                holder[key] = {"type": old}
            elif not isinstance(old, dict | list):
                raise ConfigError(f"{self.title}: {dotted(done)} is {old!r}, which has no part {rest[0]!r}")
            holders.append(holder[key])
        if isinstance(old, dict) and isinstance(self.value, dict) and not self.value.keys() & {"type", "_target_"}:
            for name, value in self.value.items():
                replace(self, keys=(*self.keys, str(name)), value=value).apply(document, code)
        else:
            holder[key] = merged(old, self.value)
            document.places |= {keys: self.title for keys, _ in walk(self.value, done)}

    def _next_key(
        self, document: Document, holders: list[Any], done: Keys, rest: tuple[str, ...], code: Code
    ) -> tuple[Any, tuple[str, ...]]:
        holder = holders[-1]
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
        if self.adds or _may_be_new(holders, (*done, rest[0]), code):
            return rest[0], rest[1:]
        cause = unknown("key", rest[0], names)
        if elsewhere := [keys for keys, _ in walk(document.tree) if keys[-len(rest) :] == rest]:
            cause = f"unknown key {rest[0]!r}; did you mean {dotted(elsewhere[0])}?"
        raise ConfigError(f"{self.title}: {cause} (a leading + adds a new key)")


def _may_be_new(holders: list[Any], keys: Keys, code: Code) -> bool:
    """Whether the key is known to be valid, or will be checked with the rest of the config."""
    match keys:
        case ("project_root",) | ("pools", "default"):
            return True
        case (section,):
            return section in SECTIONS
        case (section, *_) if section not in (*SECTIONS, "dataloader", "dataset"):
            return False
        case ("loaders" | "pools" | "dataset", _, _) | ("loaders", _, "pack", _) | ("dataset", _, "loader", _):
            return True
    holder, outer = holders[-1], holders[-2]
    if target_key(holder) == "type" or (not holder and keys[-1] in ("type", "_target_")):
        return keys[-1] in ("type", "args", "_target_")
    target = outer["type"] if keys[-2] == "args" and target_key(outer) == "type" else holder.get("_target_")
    if target is None:
        return keys[0] == "dataloader" and len(keys) == 3
    if builtin(target) or builder_name(target):
        return True
    try:
        return keys[-1] in inspect.signature(code.load(target) if isinstance(target, str) else target).parameters
    except Exception:  # Opening the dataset will say what is wrong with its code.
        return False
