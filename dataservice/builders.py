"""LiBai's builders and DBNet's `get_dataloader`. Called, they return ready loaders; lazy, they go in a config."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from dataservice.config import dbnet
from dataservice.config.builder_specs import loaders_of
from dataservice.config.lazy import plain
from dataservice.config.naming import as_spec, target_key
from dataservice.embedded import DataLoader

_CALLERS_OWN = {"base", "rank", "world_size", "framework", "device", "generator"}


def _specs_in(value: Any, name: str = "") -> Any:
    """Turn lazy calls into specs, and leave the program's live objects as they are."""
    if OmegaConf.is_config(value):
        value = plain(value)
    if target_key(value):
        return as_spec(plain(value), key=name.rpartition("_")[2])
    return [_specs_in(item) for item in value] if type(value) is list else value


def _ready(spec: dict[str, Any], base: str | os.PathLike[str]) -> DataLoader:
    options = {name: value for name, value in spec.items() if name != "dataset"}
    return DataLoader(spec["dataset"], base=Path(base).absolute(), **options)


def _build(builder: str, options: dict[str, Any], **arguments: Any) -> list[DataLoader]:
    own = {name: options.pop(name) for name in _CALLERS_OWN & options.keys()}
    base = own.pop("base", ".")
    specs = loaders_of(builder, {name: _specs_in(value, name) for name, value in (arguments | options).items()})
    return [_ready(spec | own, base) for spec in specs]


def build_image_train_loader(
    dataset: Any,
    batch_size: int | None = None,
    *,
    sampler: Any = None,
    collate_fn: Any = None,
    weights: Sequence[float] | None = None,
    **options: Any,
) -> DataLoader:
    """Return a shuffled loader over one dataset or a list of them, which are joined or, with `weights`, mixed.

    As in LiBai it never ends, unless `endless=False`, `weights` or a `sampler` gives it epochs. `options` are
    DataLoader's, and LiBai's `train_batch_size`, `consumed_samples`, `dataset_mixer` and `mixup_func`.
    """
    given = {"batch_size": batch_size, "sampler": sampler, "collate_fn": collate_fn, "weights": weights}
    return _build("build_image_train_loader", options, dataset=dataset, **given)[0]


def build_image_test_loader(
    dataset: Any, batch_size: int | None = None, *, sampler: Any = None, collate_fn: Any = None, **options: Any
) -> DataLoader:
    """Return a loader that gives each sample of one dataset, or of a list of them, once and in order.

    `options` are DataLoader's, and LiBai's `test_batch_size`.
    """
    given = {"batch_size": batch_size, "sampler": sampler, "collate_fn": collate_fn}
    return _build("build_image_test_loader", options, dataset=dataset, **given)[0]


def build_train_valid_test_loader(
    dataset: Any,
    batch_size: int | None = None,
    *,
    splits: Sequence[float] | Sequence[Sequence[float]] = (0.8, 0.2, 0),
    sampler: Any = None,
    collate_fn: Any = None,
    weights: Sequence[float] | None = None,
    **options: Any,
) -> tuple[DataLoader, DataLoader, DataLoader]:
    """Split each dataset by `splits`, join like parts, and return the training, validation and test loaders.

    `sampler` and `weights` shape training only. `options` are those of the other two builders, `test_sampler`, and
    `split_seed`, `stratify` and `split_shuffle` (false for LiBai's consecutive ranges), which decide the split.
    """
    given = {"batch_size": batch_size, "sampler": sampler, "collate_fn": collate_fn, "weights": weights}
    train, valid, test = _build("build_train_valid_test_loader", options, dataset=dataset, splits=splits, **given)
    return train, valid, test


def get_dataloader(
    section: Any, distributed: bool = False, *, base: str | os.PathLike[str] = ".", **options: Any
) -> DataLoader | None:
    """Return the loader of a DBNet config's `dataset.train` or `dataset.validate`, or None if it has no `data_path`.

    Relative paths start at `base`. `options` are DataLoader's, and replace the section's own.
    """
    spec = dbnet.loader_of(as_spec(plain(section)), distributed)
    return None if spec is None else _ready(spec | options, base)
