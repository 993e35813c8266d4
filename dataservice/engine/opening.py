"""Opens a dataset: the slow work, which a process of its own does once for each version."""

import pickle
import time
import traceback
from collections.abc import Iterator
from typing import Any

import numpy as np

from dataservice.config.builtin import BUILTIN
from dataservice.config.code import Code
from dataservice.config.context import Bound
from dataservice.config.registry import builtin_name, is_import_path, is_nested_component
from dataservice.config.specs import Component, Config, parse
from dataservice.engine.recipe import Dataset
from dataservice.sources.base import Source
from dataservice.sources.user import UserSource
from dataservice_client.errors import ConfigError

_HISTOGRAM_BARS = 1000


def open_dataset(name: str, bound: Bound) -> Dataset:
    began = time.monotonic()
    source = Source.build(bound)
    length = source.length if isinstance(source, UserSource) else len(source)
    return Dataset(
        name=name,
        source=pickle.dumps(source),
        code=bound.context.code,
        fingerprint=source.fingerprint,
        version=source.version,
        length=length,
        classes=source.classes,
        histogram=_histogram(source) if length and length <= 1 << 26 else None,
        seconds=time.monotonic() - began,
    )


def _histogram(source: Source) -> dict[str, int] | None:
    """Count the samples of each class, or of the largest classes if there are many."""
    labels = source.labels()
    if labels is None or labels.ndim != 1 or labels.dtype.kind not in "iubU":
        return None
    values, counts = np.unique(labels, return_counts=True)
    largest = np.sort(np.argsort(-counts, kind="stable")[:_HISTOGRAM_BARS])
    names = dict(enumerate(source.classes or []))
    histogram: dict[str, int] = {}
    for value, count in zip(values[largest].tolist(), counts[largest].tolist(), strict=True):
        label = names.get(value, str(value))
        histogram[label] = histogram.get(label, 0) + count
    return histogram


def users_code(config: Config) -> list[str]:
    """Return the import paths in a config."""

    def walk(value: Any) -> Iterator[str]:
        if isinstance(value, dict) and is_nested_component(value):
            value = parse(Component, value)
        if isinstance(value, Component):
            ours = value.type in config.components or any(builtin_name(kind, value.type) for kind in BUILTIN)
            if is_import_path(value.type) and not ours:
                yield value.type
            yield from walk(value.args)
        elif isinstance(value, dict | list):
            for item in value.values() if isinstance(value, dict) else value:
                yield from walk(item)

    return sorted(set(walk([config.datasets, config.components, [dict(each) for each in config.loaders.values()]])))


def capture_code(code: Code, targets: list[str]) -> Code:
    try:
        return code.capture(targets)
    except (Exception, SystemExit) as error:  # User code may raise anything.
        message = f"cannot import your code ({', '.join(targets)}): {type(error).__name__}: {error}"
        raise ConfigError(message, traceback=traceback.format_exc()) from error
