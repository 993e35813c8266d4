"""The last steps of a batch, from uint8 to what the model takes. Server and client both run this code."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from . import finish_passes as passes
from .errors import ConfigError, ProtocolError
from .finish_arrays import Allocate, NumPyArrays, arrays_for, dtype_name
from .finish_passes import Pass, Step

__all__ = ["Allocate", "Step", "finish", "image_key", "label_key", "with_image"]

MAX_STEPS = 256
_OPS = ("to_float", "normalize", "erase", "mix")
# Few enough to stay in the CPU's cache as float32, and enough that NumPy seldom drops the GIL and waits to get it back.
_BLOCK_VALUES = 640_000


def image_key(sample: Any) -> str | int | None:
    """Return where a sample or a batch keeps its image, or None if it has no parts or no such field."""
    if isinstance(sample, Mapping):
        return "image" if "image" in sample else "img" if "img" in sample else None
    return 0 if isinstance(sample, tuple | list) and sample else None


def label_key(batch: Any) -> str | int:
    """Return where a batch keeps its labels."""
    if isinstance(batch, Mapping):
        if key := "label" if "label" in batch else "labels" if "labels" in batch else None:
            return key
    elif isinstance(batch, tuple | list) and len(batch) > 1:
        return 1
    raise ConfigError("Mixup and CutMix need samples with the fields 'image' and 'label', or (image, label) pairs")


def with_image(sample: Any, image: Any) -> Any:
    """Return a sample or a batch like this one, but for its image."""
    key = image_key(sample)
    return image if key is None else _with_part(sample, key, image)


def _with_part(sample: Any, key: str | int, value: Any) -> Any:
    if isinstance(key, str):
        return {**sample, key: value}
    parts = [*sample[:key], value, *sample[key + 1 :]]
    return sample._make(parts) if hasattr(sample, "_make") else type(sample)(parts)


def finish(batch: Any, steps: list[Step], allocate: Allocate = np.empty) -> Any:
    """Apply `steps` to a collated batch of NumPy arrays or torch tensors. The input's arrays are not changed."""
    if not isinstance(steps, list) or len(steps) > MAX_STEPS or not all(map(_is_step, steps)):
        raise ProtocolError(f"finishing takes a list of at most {MAX_STEPS} steps, each with an 'op' from {_OPS}")
    if not steps:
        return batch
    key = image_key(batch)
    if key is None and isinstance(batch, Mapping):
        raise ConfigError(f"an image transform needs the field 'image' or 'img'; the batch has {list(batch)}")
    images = batch if key is None else batch[key]
    arrays = arrays_for(images, "images", allocate)
    if not images.ndim:
        raise ConfigError("the batch's images have no batch axis")

    for step in steps:
        if step["op"] == "mix":
            labels = batch[label_key(batch)]
            soft = passes.soft_labels(step, arrays_for(labels, "labels", allocate), labels, len(images))
            batch = _with_part(batch, label_key(batch), soft)

    dtype, ops = dtype_name(images), [step["op"] for step in steps]
    if dtype != "uint8" or "to_float" not in ops:
        return with_image(batch, _run(images, steps, arrays, dtype))
    at = ops.index("to_float")
    return with_image(batch, _run(_run(images, steps[:at], arrays, dtype), steps[at:], arrays, "float32"))


def _is_step(step: Any) -> bool:
    return isinstance(step, dict) and isinstance(step.get("op"), str) and step["op"] in _OPS


def _run(images: Any, steps: list[Step], arrays: NumPyArrays, dtype: str) -> Any:
    """Copy the images into a new array of `dtype`, taking each block through every step while it is in the cache."""
    shape = tuple(images.shape)
    unscaled = dtype != dtype_name(images)
    work: list[Pass] = []
    for position, step in enumerate(steps):
        if step["op"] == "normalize":
            merged = unscaled and position == 1
            if merged:
                work.pop()
            work.append(passes.normalize(step, arrays, shape, dtype, top=255 if merged else 1))
        elif step["op"] == "erase":
            work.append(passes.erase(step, arrays, shape, dtype))
        elif step["op"] == "mix":
            work.append(passes.mix(step, arrays, shape, dtype))
        elif unscaled and position == 0:
            work.append(passes.scale_to_one(arrays))
    if not work:
        return images

    out = arrays.empty(shape, dtype)
    size = _BLOCK_VALUES // max(math.prod(shape[1:]), 1) if arrays.in_host_memory else shape[0]
    for groups in _blocks(shape[0], size, mirrored=any(step["op"] == "mix" for step in steps)):
        for rows in groups:
            out[rows] = images[rows]
        for apply in work:
            apply(out, groups)
    return out


def _blocks(count: int, size: int, *, mirrored: bool) -> Iterator[list[slice]]:
    """Cover `count` rows, about `size` at a time; if `mirrored`, in pairs of slices from the two ends."""
    end, size = (count // 2, max(size // 2, 1)) if mirrored else (count, max(size, 1))
    for start in range(0, end, size):
        stop = min(start + size, end)
        yield [slice(start, stop), slice(count - stop, count - start)] if mirrored else [slice(start, stop)]
    if mirrored and count % 2:
        yield [slice(end, end + 1)]
