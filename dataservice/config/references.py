"""Resolves `${...}` references with OmegaConf."""

import functools
import operator
import re
from typing import Any

from dataservice.config.document import Document, walk


def referenced(document: Document) -> set[str]:
    """Return the words in the config's references, among which are the top-level keys that they need."""
    texts = (value for _, value in walk(document.tree) if isinstance(value, str))
    return {
        word for text in texts for inside in re.findall(r"\$\{[^}]*", text) for word in re.findall(r"[\w-]+", inside)
    }


def resolved(document: Document, *keys: str) -> Any:
    """Return one part with its references resolved. The other parts may be unfinished."""
    part = functools.reduce(operator.getitem, keys, document.tree)
    if not any(isinstance(value, str) and ("${" in value or value == "???") for _, value in walk(part)):
        return part
    from omegaconf import OmegaConf
    from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

    from dataservice.config.lazy import editable

    needed = referenced(document) | {keys[0]}
    try:
        root = editable({name: value for name, value in document.tree.items() if name in needed})
        node = functools.reduce(operator.getitem, keys, root)
        return OmegaConf.to_container(node, resolve=True, throw_on_missing=True) if OmegaConf.is_config(node) else node
    except (OmegaConfBaseException, RecursionError) as error:
        parts = re.findall(r"[^.\[\]]+", str(getattr(error, "full_key", None) or keys[0]))
        cause = "a value is required here" if isinstance(error, MissingMandatoryValue) else str(error).splitlines()[0]
        raise document.mistake(tuple(int(part) if part.isdecimal() else part for part in parts), cause) from None
