"""A service that streams prefetched, collated, rank-sharded batches to training jobs.

Names load on first use, so that importing one part does not import them all.
"""

import pkgutil
from typing import Any

from dataservice.config.builtin import BUILTIN

_BUILDERS = ("build_image_train_loader", "build_image_test_loader", "build_train_valid_test_loader", "get_dataloader")
_EXPORTS = {
    "DataLoader": "dataservice.embedded:DataLoader",
    "LazyCall": "dataservice.config.lazy:LazyCall",
    "instantiate": "dataservice.config.lazy:instantiate",
    "Sampler": "dataservice.sampling.base:Sampler",
    "slice_scatter": "dataservice.ops:slice_scatter",
    **{name: f"dataservice.builders:{name}" for name in _BUILDERS},
    **{name: path for types in BUILTIN.values() for name, path in types.items()},
}
__all__ = sorted(_EXPORTS)


def __getattr__(name: str) -> Any:
    if name not in _EXPORTS:
        raise AttributeError(f"module 'dataservice' has no attribute {name!r}")
    return pkgutil.resolve_name(_EXPORTS[name])


def __dir__() -> list[str]:
    return __all__
