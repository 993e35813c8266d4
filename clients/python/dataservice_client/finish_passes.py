"""Each kind of step, checked against its batch and then applied in place to a few rows at a time."""

from collections.abc import Callable
from typing import Any

import numpy as np

from .errors import ConfigError, ProtocolError
from .finish_arrays import NumPyArrays, dtype_name
from .finish_noise import noise
from .wire import Array

Step = dict[str, Any]
"""`op` names the operation. The other values are JSON values, or arrays with one row for each sample."""
Pass = Callable[[Any, list[slice]], None]
"""Changes some rows of the images. Two slices are each other's mirror image in the batch."""

MAX_SOFT_LABEL_BYTES = 1 << 30
_FLOAT32_MAX = float(np.finfo(np.float32).max)


def _numbers(step: Step, name: str) -> Array:
    values = step.get(name)
    if isinstance(values, list | tuple) and values and all(map(_is_number, values)):
        return np.array(values, np.float64)
    raise ProtocolError(f"the step {step['op']!r} needs a list of finite numbers as {name!r}")


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) <= _FLOAT32_MAX


def _rows(step: Step, name: str, shape: tuple[int, ...], kinds: str, most: Any = None) -> Array:
    values = step.get(name)
    if not isinstance(values, np.ndarray) or values.shape != shape or values.dtype.kind not in kinds:
        raise ProtocolError(f"the step {step['op']!r} needs an array of shape {shape} and kind {kinds!r} as {name!r}")
    if most is not None and not ((values >= 0) & (values <= most)).all():
        raise ProtocolError(f"the step {step['op']!r} has {name!r} outside 0 to {most}")
    return values


def _windows(step: Step, shape: tuple[int, ...]) -> list[tuple[Any, ...] | None]:
    """Return each row's box (top, left, bottom, right) as an index, or None where it is empty."""
    boxes = _rows(step, "boxes", (shape[0], 4), "iu", shape[-2:] * 2 if len(shape) > 2 else 0)
    return [
        (..., slice(top, bottom), slice(left, right)) if top < bottom and left < right else None
        for top, left, bottom, right in boxes.tolist()
    ]


def check_channels(name: str, counts: tuple[int, ...], shape: tuple[int, ...]) -> None:
    """Refuse a batch that is not channel-first images with one channel for each value, or one value for all."""
    if len(shape) < 4:
        raise ConfigError(f"{name} needs C×H×W images, not the shape {shape[1:]}; put ToTensor before it")
    for count in counts:
        if count not in (1, shape[-3]):
            raise ConfigError(
                f"{name} has {count} values, but images of shape {shape[1:]} have {shape[-3]} channels; "
                "give one value for each channel, and put ToTensor first if the images are H×W×C"
            )


def scale_to_one(arrays: NumPyArrays) -> Pass:
    # An array, because torch on a GPU multiplies by the reciprocal of a plain number, which rounds differently.
    top = arrays.constant([255], "float32")

    def apply(images: Any, groups: list[slice]) -> None:
        for rows in groups:
            block = images[rows]
            block /= top

    return apply


def normalize(step: Step, arrays: NumPyArrays, shape: tuple[int, ...], dtype: str, top: int) -> Pass:
    """Normalise values whose white is `top`, as one multiplication and one addition."""
    mean, std = _numbers(step, "mean"), _numbers(step, "std")
    if len({len(mean), len(std)} - {1}) > 1:
        raise ProtocolError(f"the step 'normalize' has {len(mean)} values of 'mean' and {len(std)} of 'std'")
    if (abs(std) * _FLOAT32_MAX <= np.maximum(abs(mean), 1)).any():
        raise ProtocolError("the step 'normalize' has a 'std' of zero")
    if "float" not in dtype:
        raise ConfigError(f"Normalize needs float images, not {dtype}; ToTensor before it turns uint8 into floats")
    check_channels("Normalize", (len(mean), len(std)), shape)
    scale = arrays.constant((1 / (std * top)).reshape(-1, 1, 1), dtype)
    shift = arrays.constant((-mean / std).reshape(-1, 1, 1), dtype)

    def apply(images: Any, groups: list[slice]) -> None:
        for rows in groups:
            block = images[rows]
            block *= scale
            block += shift

    return apply


def erase(step: Step, arrays: NumPyArrays, shape: tuple[int, ...], dtype: str) -> Pass:
    random = isinstance(step.get("value"), str) and step["value"] == "random"
    keys = _rows(step, "keys", shape[:1], "u").tolist() if random else []
    values = np.zeros(1) if random else _numbers(step, "value")
    check_channels("RandomErasing", (len(values),), shape)
    if "float" not in dtype and (random or dtype == "bool" or not _holds(dtype, values)):
        raise ConfigError(f"RandomErasing cannot put {step['value']!r} into {dtype} images; put ToTensor before it")
    fill = arrays.constant(values.reshape(-1, 1, 1), dtype)
    windows = _windows(step, shape)

    def apply(images: Any, groups: list[slice]) -> None:
        for rows in groups:
            for row, window in enumerate(windows[rows], rows.start):
                if window:
                    patch = images[row][window]
                    patch[...] = arrays.constant(noise(keys[row], tuple(patch.shape)), dtype) if random else fill

    return apply


def _holds(dtype: str, values: Array) -> bool:
    bounds = np.iinfo(dtype)
    return all(value.is_integer() and bounds.min <= value <= bounds.max for value in values.tolist())


def mix(step: Step, arrays: NumPyArrays, shape: tuple[int, ...], dtype: str) -> Pass:
    """Blend each row with its mirror row by `blend`, or paste the mirror row's pixels into its box."""
    if "float" not in dtype and dtype != "uint8":
        raise ConfigError(f"Mixup and CutMix need float or uint8 images, not {dtype}")
    blend = _rows(step, "blend", shape[:1], "f", 1)
    blended, windows = blend.tolist(), _windows(step, shape)
    exact = "float32" if dtype == "uint8" else dtype
    shares = arrays.constant(blend.reshape(-1, *[1] * (len(shape) - 1)), exact)
    scratch: Any = None

    def blend_floats(one: Any, other: Any, front: slice, back: slice) -> None:
        nonlocal scratch
        if scratch is None:  # The first group is the largest.
            scratch = arrays.empty(tuple(one.shape), exact)
        gap = arrays.library.subtract(arrays.mirrored(other), one, out=scratch[: len(one)])
        if blended[front] == blended[back][::-1]:
            gap *= shares[front]
            other -= arrays.mirrored(gap)
        else:
            other -= arrays.mirrored(gap) * shares[back]
            gap *= shares[front]
        one += gap

    def apply(images: Any, groups: list[slice]) -> None:
        if len(groups) == 1:  # The middle row of an odd batch is its own mirror.
            return
        front, back = groups
        one, other = images[front], images[back]
        patches: list[tuple[Any, Any]] = []
        for rows, own, mirror in ((front, one, other), (back, other, one)):
            boxes = windows[rows]
            if boxes[0] and boxes.count(boxes[0]) == len(boxes):
                patches.append((own[boxes[0]], arrays.converted(arrays.mirrored(mirror[boxes[0]]), dtype)))
            else:
                cut = [(row, box) for row, box in enumerate(boxes) if box]
                patches += [(own[row][box], arrays.converted(mirror[-1 - row][box], dtype)) for row, box in cut]
        if any(blended[front]) or any(blended[back]):
            if dtype == exact:
                blend_floats(one, other, front, back)
            else:
                floats = arrays.converted(one, exact), arrays.converted(other, exact)
                blend_floats(*floats, front, back)
                one[...], other[...] = floats[0].round(), floats[1].round()
        for target, pixels in patches:
            target[...] = pixels

    return apply


def check_labels(labels: Any, rows: int, classes: int) -> bool:
    """Return whether the labels are class numbers, and not yet a row of weights for each sample."""
    shape, dtype = tuple(labels.shape), dtype_name(labels)
    if shape in ((rows,), (rows, 1)) and "float" not in dtype:
        return True
    if shape == (rows, classes):
        return False
    raise ConfigError(
        f"Mixup and CutMix need {rows} integer labels, or {rows} rows of num_classes={classes} weights, "
        f"but the labels are {dtype} of shape {shape}"
    )


def soft_labels(step: Step, arrays: NumPyArrays, labels: Any, rows: int) -> Any:
    """Return float32 rows that give each label `own` of the weight, and its mirror row's label the rest."""
    classes, smoothing = step.get("num_classes"), step.get("label_smoothing", -1)
    if type(classes) is not int or not 0 < classes * max(rows, 1) * 4 <= MAX_SOFT_LABEL_BYTES:
        raise ProtocolError(f"the step 'mix' needs a 'num_classes' that fits in {MAX_SOFT_LABEL_BYTES} bytes of labels")
    if not _is_number(smoothing) or not 0 <= smoothing <= 1:
        raise ProtocolError("the step 'mix' needs a 'label_smoothing' from 0 to 1")
    own = _rows(step, "own", (rows,), "f", 1).astype(np.float64).reshape(-1, 1)
    if check_labels(labels, rows, classes):
        labels = arrays.converted(labels, "int64").reshape(-1, 1) == arrays.constant(np.arange(classes), "int64")
    else:
        smoothing = 0
    weights = arrays.converted(labels, "float32")
    soft = arrays.mirrored(weights) * arrays.constant((1 - own) * (1 - smoothing), "float32")
    weights *= arrays.constant(own * (1 - smoothing), "float32")
    soft += weights
    soft += arrays.constant([smoothing / classes], "float32")
    return soft
