"""Reads YAML and JSON configs, and the files that they inherit from."""

import json
import re
from pathlib import Path
from typing import Any, ClassVar

import yaml

from dataservice import limits
from dataservice.config.document import Document, Keys
from dataservice_client.errors import ConfigError

_TAG = "tag:yaml.org,2002:"
_WHOLE = r"[-+]?(?:0|[1-9][0-9]*(?:_[0-9]{3})*)"
_SCALARS = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": _WHOLE,
    "float": rf"(?:{_WHOLE}(?:\.[0-9]*)?|[-+]?\.[0-9]+)(?:[eE][-+]?[0-9]+)?|[-+]?\.inf|\.nan",
    "merge": r"<<",
}
_MOST_VALUES = 1 << 20


class _Loader(yaml.SafeLoader):
    """Reads plain numbers only, so that `007`, `no`, `12:30` and `2024-01-02` stay text."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {}  # type: ignore[misc]


for _name, _pattern in _SCALARS.items():
    _Loader.add_implicit_resolver(_TAG + _name, re.compile(rf"(?:{_pattern})\Z"), None)


class _Reader:
    """Turns YAML's nodes into plain values, and notes the line of each in `document`."""

    def __init__(self, document: Document) -> None:
        self.document = document
        self.first_seen: dict[int, Keys] = {}
        self.count = 0
        self.scalars = yaml.constructor.SafeConstructor()

    def place(self, node: yaml.Node) -> str:
        return f"{self.document.title}:{node.start_mark.line + 1}"

    def value(self, node: yaml.Node, keys: Keys) -> Any:
        self.count += 1
        if len(keys) > limits.JSON_DEPTH or self.count > _MOST_VALUES:
            raise ConfigError(
                f"{self.place(node)}: a config may nest {limits.JSON_DEPTH} deep and hold {_MOST_VALUES} values"
            )
        if (first := self.first_seen.setdefault(id(node), keys)) != keys:
            self.document.aliased.update(first[:1])
        if node.tag.removeprefix(_TAG) not in ("str", "seq", "map", "python/tuple", "null", "bool", "int", "float"):
            raise ConfigError(f"{self.place(node)}: the tag {node.tag} is not allowed; a config holds plain values")
        if isinstance(node, yaml.MappingNode):
            return self.mapping(node, keys)
        if isinstance(node, yaml.SequenceNode):
            self.document.places |= {(*keys, at): self.place(item) for at, item in enumerate(node.value)}
            return [self.value(item, (*keys, at)) for at, item in enumerate(node.value)]
        try:
            return self.scalars.construct_object(node)
        except (ValueError, LookupError):
            raise ConfigError(f"{self.place(node)}: {node.value[:80]!r} is not a valid {node.tag}") from None

    def mapping(self, node: yaml.MappingNode, keys: Keys) -> dict[Any, Any]:
        inherited: dict[Any, Any] = {}
        own: dict[Any, Any] = {}
        lines: dict[Any, int] = {}
        for key_node, value_node in node.value:
            if key_node.tag == _TAG + "merge":
                parents = value_node.value if isinstance(value_node, yaml.SequenceNode) else [value_node]
                for parent in parents:
                    if not isinstance(parent, yaml.MappingNode) or parent is node:
                        raise ConfigError(f"{self.place(key_node)}: `<<` takes other mappings")
                    inherited = self.value(parent, keys) | inherited
                continue
            if not isinstance(key_node, yaml.ScalarNode):
                raise ConfigError(f"{self.place(key_node)}: a key must be a name; put `${{...}}` and `{{` in quotes")
            key = self.value(key_node, keys)
            if key in own:
                raise ConfigError(f"{self.place(key_node)}: the key {key!r} was already given on line {lines[key]}")
            own[key], lines[key] = self.value(value_node, (*keys, key)), key_node.start_mark.line + 1
            self.document.places[(*keys, key)] = self.place(key_node)
        return inherited | own


def parse(text: str | bytes, document: Document) -> Any:
    """Return the value of one YAML text."""
    try:
        node = yaml.compose(text, _Loader)
        return None if node is None else _Reader(document).value(node, ())
    except yaml.MarkedYAMLError as error:
        line = f":{error.problem_mark.line + 1}" if error.problem_mark else ""
        begun = f" on line {error.context_mark.line + 1}" if error.context_mark else ""
        context = f" ({error.context}{begun})" if error.context else ""
        if (
            (mark := error.problem_mark) and mark.buffer and mark.pointer is not None
        ):  # Quoted, so that a tab or a no-break space shows.
            context += " in " + repr(mark.buffer[mark.pointer - mark.column :].rstrip("\0").partition("\n")[0][:80])
        raise ConfigError(f"{document.title}{line}: {error.problem}{context}") from None
    except yaml.reader.ReaderError as error:
        raise ConfigError(f"{document.title}: {error.reason} at position {error.position}; save it as UTF-8") from None
    except RecursionError:
        raise ConfigError(f"{document.title}: a config may nest {limits.JSON_DEPTH} deep") from None


def _parse_json(data: bytes, title: str) -> Any:
    def once_each(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        mapping: dict[str, Any] = {}
        for key, value in pairs:
            if key in mapping:
                raise ValueError(f"the key {key!r} is given twice")
            mapping[key] = value
        return mapping

    try:
        return json.loads(data, object_pairs_hook=once_each)
    except json.JSONDecodeError as error:
        raise ConfigError(f"{title}:{error.lineno}: {error.msg}") from None
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{title}: {error}") from None


def read_one(path: Path) -> Document:
    document = Document(str(path), files=[path])
    try:
        data = path.read_bytes()
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from None
    tree = _parse_json(data, document.title) if path.suffix.lower() == ".json" else parse(data, document)
    if tree is None:
        raise ConfigError(f"{path} is empty; write {{}} for a config with nothing in it")
    if not isinstance(tree, dict):
        raise ConfigError(f"{path}:1: a config is a mapping with `datasets` and `loaders`, not {type(tree).__name__}")
    document.tree = tree
    return document


def with_bases(document: Document, root: Path, heirs: tuple[Path, ...] = ()) -> Document:
    """Merge a file over those that its `base` names, which lie beside it or under `root`."""
    path, whole = document.files[0], Document(document.title)
    bases, heirs = document.tree.pop("base", None) or [], (*heirs, path.resolve())
    for name in bases if isinstance(bases, list) else [bases]:
        if not isinstance(name, str):
            raise document.mistake(("base",), f"give a file or a list of files, not {name!r}")
        candidates = [folder / Path(name.replace("\\", "/")).expanduser() for folder in (path.parent, root)]
        found = next((candidate for candidate in candidates if candidate.is_file()), None)
        if found is None:
            raise document.mistake(("base",), f"there is no {name!r} in {path.parent} or in {root}")
        if found.resolve() in heirs:
            raise document.mistake(("base",), f"{name!r} inherits from itself")
        whole.absorb(with_bases(read_one(found), root, heirs))
    whole.absorb(document)
    return whole
