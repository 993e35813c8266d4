"""Users' own transforms and collate functions, as they are."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from PIL import Image

from dataservice.config.context import Bound
from dataservice.hashing import Draws
from dataservice.seeding import seed_globals
from dataservice.transforms.base import Collate, Transform, raw_image_of, with_image
from dataservice_client.errors import ConfigError
from dataservice_client.tree import map_arrays
from dataservice_client.wire import Array

_IMAGE_LIBRARIES = ("torchvision.", "timm.", "paddle.vision.")


def own(sample: Any) -> Any:
    """Return a sample that user code may write to: cached and memory-mapped arrays are read-only."""
    return map_arrays(_writable, sample)


def _writable(array: Array) -> Array:
    return array if array.flags.writeable else array.copy()


def checked_callable(made: Any, bound: Bound) -> Callable[..., Any]:
    if not callable(made):
        raise ConfigError(f"{bound.component.type} gives a {type(made).__name__}, which cannot be called")
    function: Callable[..., Any] = made
    return function


class UserTransform(Transform):
    """Gets the whole sample; one from torchvision, timm or paddle.vision gets its image, as PIL."""

    runs_user_code = True
    needs_channels_last = False

    def __init__(self, made: Any, bound: Bound) -> None:
        self.function = checked_callable(made, bound)
        self.deterministic = getattr(made, "deterministic", None) is True
        self.version = str(getattr(made, "version", ""))
        self._takes_image = type(made).__module__.startswith(_IMAGE_LIBRARIES)

    def __call__(self, sample: Any, draws: Draws) -> Any:
        seed_globals(draws.key())
        if not self._takes_image:
            result = self.function(own(sample))
            if result is None:
                raise ConfigError(f"the transform {self.function!r} returned None; it must return the sample")
            return result
        if isinstance(sample, Mapping) and sample.keys() & {"boxes", "polygons", "mask", "masks"}:
            raise ConfigError(f"{self.function!r} would see only the image, and leave its annotations behind")
        image = raw_image_of(sample)
        if getattr(getattr(image, "dtype", None), "name", None) == "uint8":
            image = Image.fromarray(image)
        return with_image(sample, self.function(image))


class UserCollate(Collate):
    def __init__(self, function: Callable[[Any], Any]) -> None:
        self.function = function

    def __call__(self, samples: Sequence[Any], indices: Sequence[int] | None = None) -> Any:
        return self.function(samples)
