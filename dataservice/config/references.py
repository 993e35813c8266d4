"""Resolves `${...}` references with OmegaConf."""

import re
from typing import Any

from dataservice.config.document import Document, Keys, walk


def referenced(document: Document) -> set[str]:
    """Return the top-level keys that some reference names."""
    texts = (value for _, value in walk(document.tree) if isinstance(value, str))
    return {name for text in texts for name in re.findall(r"\$\{\s*\.*([\w-]+)", text)}


def resolved(document: Document, key: str) -> Any:
    """Return one top-level part with its references resolved. The other parts may be unfinished."""
    part = document.tree.get(key)
    if not any(isinstance(value, str) and ("${" in value or value == "???") for _, value in walk(part)):
        return part
    from omegaconf import OmegaConf
    from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

    from dataservice.config.lazy import editable

    try:
        root = editable(document.tree)
        node = root[key]
        return OmegaConf.to_container(node, resolve=True, throw_on_missing=True) if OmegaConf.is_config(node) else node
    except (OmegaConfBaseException, RecursionError) as error:
        parts = re.findall(r"[^.\[\]]+", str(getattr(error, "full_key", None) or key))
        keys: Keys = tuple(int(part) if part.isdecimal() else part for part in parts)
        cause = "a value is required here" if isinstance(error, MissingMandatoryValue) else str(error).splitlines()[0]
        raise document.mistake(keys, cause) from None
