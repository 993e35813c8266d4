"""Random flips."""

from typing import Annotated, ClassVar

from pydantic import Field

from dataservice import hashing
from dataservice.hashing import Keys
from dataservice.transforms.fused import Geometric
from dataservice.transforms.view import Layout


class _Flip(Geometric):
    _axis: ClassVar[int]

    def __init__(self, p: Annotated[float, Field(ge=0, le=1)] = 0.5) -> None:
        self._p = p
        self.deterministic = p in (0, 1)

    def place(self, layout: Layout, keys: Keys) -> None:
        layout.view.flip(self._axis, hashing.uniform(keys, 1)[:, 0] < self._p)


class RandomHorizontalFlip(_Flip):
    """Swaps left and right, with probability `p`."""

    _axis = 1


class RandomVerticalFlip(_Flip):
    """Swaps top and bottom, with probability `p`."""

    _axis = 0
