"""Serves the `dataloader` section of a LiBai config."""

from collections.abc import Iterator
from typing import Any

from dataservice.config import references
from dataservice.config.builder_specs import builder_name, loaders_of
from dataservice.config.code import Code
from dataservice.config.document import Document, Keys
from dataservice.config.specs import Component, parse
from dataservice_client.errors import ConfigError


def _trainers_values(document: Document, builder: str, args: dict[str, Any]) -> dict[str, Any]:
    """LiBai's trainer hands these over from the `train` section, so its configs leave them out."""
    wanted = {"seed": "seed"}
    if "batch_size" not in args:
        wanted["test_batch_size"] = "test_micro_batch_size"
        if builder != "build_image_test_loader":
            wanted["train_batch_size"] = "train_micro_batch_size"
    train = document.tree.get("train")
    return {
        name: references.resolved(document, "train", key)
        for name, key in wanted.items()
        if isinstance(train, dict) and key in train and args.get(name) is None
    }


def _loaders(document: Document, keys: Keys, entry: Any, code: Code) -> list[dict[str, Any]]:
    if isinstance(entry, dict) and "dataset" in entry and "_target_" not in entry:
        return [entry]
    call = parse(Component, entry)
    if not (builder := builder_name(call.type)) or not isinstance(call.args, dict):
        raise ConfigError(
            f"{call.type} is not a builder; call build_image_train_loader, build_image_test_loader or "
            "build_train_valid_test_loader with LazyCall"
        )
    return loaders_of(builder, call.args | _trainers_values(document, builder, call.args), code)


def loaders(document: Document, section: Any, code: Code) -> Iterator[tuple[str, Keys, dict[str, Any]]]:
    """Yield the name of each loader, where it was written, and its spec."""
    if not isinstance(section, dict):
        raise document.mistake(("dataloader",), "give a mapping with `train` and `test`")
    taken: set[str] = set()
    # `train` goes first, as the three-way builder takes the names `valid` and `test` too.
    for name, value in sorted(section.items(), key=lambda item: item[0] != "train"):
        if value is None or isinstance(value, int | float):
            continue
        for number, entry in enumerate(value if isinstance(value, list) else [value]):
            keys = ("dataloader", name, number) if isinstance(value, list) else ("dataloader", name)
            try:
                specs = _loaders(document, keys, entry, code)
            except (ConfigError, TypeError) as error:
                raise document.mistake(keys, str(error)) from None
            first = f"{name}-{number}" if isinstance(value, list) or name in taken else str(name)
            rest = ["valid", "test"] if first == "train" else [f"{first}-valid", f"{first}-test"]
            for served, spec in zip([first, *rest], specs, strict=False):
                taken.add(served)
                yield served, keys, spec
