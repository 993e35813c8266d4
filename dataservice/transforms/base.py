"""What the engine asks of an operation, and how operations find the image in a sample."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

from dataservice.config.context import Bound
from dataservice.config.registry import Part
from dataservice.hashing import Draws, Keys
from dataservice.imaging import Encoded
from dataservice_client.arrays import as_array
from dataservice_client.errors import ConfigError
from dataservice_client.finish import Step, image_key, with_image
from dataservice_client.wire import Array

__all__ = ["BatchTransform", "Collate", "Finishing", "Transform", "image_of", "with_image"]


class Transform(Part):
    """An operation on one sample.

    The input may be read-only, as it may lie in the cache: return a new sample and new arrays. An image is uint8
    H×W×C (or H×W) until `PILToTensor` or `ToTensor`. `boxes` (N×4, XYXY), `polygons` (N×K×2, or a list of K×2),
    `mask` (H×W) and `masks` (N×H×W) follow its geometry.
    """

    kind = "transform"

    deterministic = False
    """Whether it ignores its draws, so that its output may be cached."""
    version = "1"
    """Part of the cache key: change it when the output changes."""
    runs_user_code = False
    needs_channels_last = True
    """Whether it reads the image as H×W×C, and so cannot run after the layout has changed."""

    def __call__(self, sample: Any, draws: Draws) -> Any:
        raise NotImplementedError

    def fuse(self, following: "Transform") -> "Transform | None":
        """Return one operation that does this and then `following` at less cost, if there is one."""
        return None

    @classmethod
    def adopt(cls, made: Any, bound: Bound) -> Self:
        from dataservice.transforms.user import UserTransform

        return UserTransform(made, bound)  # type: ignore[return-value]


class Finishing(Transform):
    """An operation on C×H×W images that is drawn on the server, and applied by `dataservice_client.finish`.

    The client applies it when nothing follows on the server, so that images cross the network as uint8.
    """

    needs_channels_last = False

    def step(self, shape: tuple[int, ...], keys: Keys) -> Step:
        """Return the step for a batch of `shape` (B×C×H×W). Row i of each array in it depends on `keys[i]` alone."""
        raise NotImplementedError


class BatchTransform(Part):
    """An operation on one rank's collated batch. The built-in ones return steps for `dataservice_client.finish`."""

    kind = "batch_transform"

    def step(self, batch: Any, draws: Draws) -> Step:
        """Return the step for `batch`, whose images are B×C×H×W and may not be floats yet."""
        raise NotImplementedError


class Collate(Part):
    """Joins samples into a batch. `indices` names the samples in errors."""

    kind = "collate_fn"

    lazily = False
    """Set by the engine if nothing will read the batch before it is written, so that it may hold `wire.Stack`s."""
    stacks_images = False
    """Whether the image field is only stacked, so that finishing it can wait until after."""

    def __call__(self, samples: Sequence[Any], indices: Sequence[int] | None = None) -> Any:
        raise NotImplementedError


def raw_image_of(sample: Any) -> Any:
    """Return a mapping's `image` or `img`, a sequence's first item, or else the sample itself, as it is."""
    key = image_key(sample)
    if key is None and isinstance(sample, Mapping):
        raise ConfigError(f"an image transform needs the field 'image' or 'img'; the sample has {list(sample)}")
    return sample if key is None else sample[key]


def image_of(sample: Any) -> Array:
    """Return a sample's image as an array. A PIL image in a mode other than L or RGB becomes RGB."""
    image = raw_image_of(sample)
    if isinstance(image, Encoded):
        return image.decode()
    if hasattr(image, "convert") and image.mode not in ("L", "RGB"):
        image = image.convert("RGB")
    array = as_array(image)
    if array is None or array.ndim not in (2, 3):
        found = type(image).__name__ if array is None else f"an array of shape {array.shape}"
        raise ConfigError(f"an image transform needs an image, but the sample holds {found}")
    return array
