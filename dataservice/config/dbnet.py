"""What the `dataset` section of a DBNet config means, as loader specs with their dataset inline."""

from collections.abc import Iterator
from typing import Any

from dataservice.config.builder_specs import PROCESS_OPTIONS
from dataservice.config.checks import check_component
from dataservice.config.document import Document, Keys
from dataservice.config.specs import LoaderOptions, unknown
from dataservice_client.errors import ConfigError


def is_dbnet(tree: dict[Any, Any]) -> bool:
    sections = tree.get("dataset")
    return isinstance(sections, dict) and any(isinstance(one, dict) and "dataset" in one for one in sections.values())


def loader_of(section: Any, distributed: bool) -> dict[str, Any] | None:
    """Return the loader of `train` or `validate`, or None if the section or its `data_path` is empty."""
    if section is None:
        return None
    if not isinstance(section, dict) or not isinstance(section.get("dataset"), dict):
        raise ConfigError("a section is a mapping with `dataset` ({type, args}) and `loader`")
    for name in section.keys() - {"dataset", "loader"}:
        raise ConfigError(unknown("key", name, ["dataset", "loader"]))
    options, args = section.get("loader") or {}, section["dataset"].get("args")
    if not isinstance(options, dict):
        raise ConfigError(f"`loader` is a mapping of options, not {options!r}")
    for name in options.keys() - (known := {*LoaderOptions.model_fields, *PROCESS_OPTIONS}):
        raise ConfigError(f"loader: {unknown('key', name, known)}")
    if isinstance(args, dict) and "data_path" in args:
        paths = args["data_path"]
        if not any(paths if isinstance(paths, list) else [paths]):
            return None
    usual = {"distributed": distributed, "tail": "pad" if distributed else "exact"}
    return usual | options | {"dataset": section["dataset"], "collate_fn": options.get("collate_fn") or None}


def loaders(document: Document, sections: dict[Any, Any]) -> Iterator[tuple[str, Keys, dict[str, Any]]]:
    """Yield the name of each loader, where it was written, and its spec."""
    served = False
    for name, section in sections.items():
        try:
            spec = loader_of(section, distributed=name == "train")
        except ConfigError as error:
            raise document.mistake(("dataset", name), str(error)) from None
        if section is not None:  # An empty `data_path` may come from a typo.
            check_component(document, ("dataset", name, "dataset"), "dataset", section["dataset"], None)
        if spec is not None:
            served = True
            document.moves["loaders", str(name), "dataset"] = ("dataset", name, "dataset")
            yield str(name), ("dataset", name, "loader"), spec
    if not served:
        raise document.mistake(("dataset",), "no data_path is set; add --set dataset.train.dataset.args.data_path=FILE")
