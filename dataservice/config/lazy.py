"""Calls written down now and made later."""

from typing import Any

from omegaconf import DictConfig


def editable(tree: dict[Any, Any]) -> DictConfig:
    return DictConfig(tree, flags={"allow_objects": True})
