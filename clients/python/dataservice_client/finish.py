"""The last steps of a batch, from uint8 to what the model takes. Server and client both run this code."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from .wire import Array

Step = dict[str, Any]
"""`op` names the operation. The other values are JSON values, or arrays with one row for each sample."""
Allocate = Callable[[tuple[int, ...], Any], Array]


def image_key(sample: Any) -> str | int | None:
    """Return where a sample or a batch keeps its image, or None if it has no parts or no such field."""
    if isinstance(sample, Mapping):
        return "image" if "image" in sample else "img" if "img" in sample else None
    return 0 if isinstance(sample, tuple | list) and sample else None


def with_image(sample: Any, image: Any) -> Any:
    """Return a sample or a batch like this one, but for its image."""
    key = image_key(sample)
    if key is None:
        return image
    if isinstance(key, str):
        return {**sample, key: image}
    parts = [image, *sample[1:]]
    return sample._make(parts) if hasattr(sample, "_make") else type(sample)(parts)


def finish(batch: Any, steps: list[Step], allocate: Allocate = np.empty) -> Any:
    """Apply `steps` to a collated batch of NumPy arrays or torch tensors. The input's arrays are not changed."""
    raise NotImplementedError
