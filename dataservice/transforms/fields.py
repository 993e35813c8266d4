"""Operations on a sample's fields."""

from collections.abc import Mapping
from typing import Any

from dataservice.hashing import Draws
from dataservice.transforms.base import Transform
from dataservice_client.errors import ConfigError


class DropFields(Transform):
    """Removes the fields `names` from each sample that has them, so that they are neither collated nor sent."""

    deterministic = True
    needs_channels_last = False

    def __init__(self, names: list[str]) -> None:
        self.names = frozenset(names)

    def __call__(self, sample: Any, draws: Draws) -> Any:
        if not isinstance(sample, Mapping):
            raise ConfigError(f"DropFields needs samples with named fields, not {type(sample).__name__}")
        return {name: value for name, value in sample.items() if name not in self.names}
