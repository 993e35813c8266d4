"""Draws one sample for people: its images with their annotations, its label by name, and its other fields as text."""

import base64
import contextlib
import io
import reprlib
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image, ImageColor, ImageDraw, ImageFont

from dataservice.server.replies import Picture, Text, View
from dataservice.server.unbatching import fields_of
from dataservice.transforms.text import IGNORED
from dataservice_client.wire import Array

_PICTURES, _SHAPES, _MASKS, _CHARACTERS, _TOKENS = 6, 500, 100, 2000, 2048
_COLOURS = ("#ff4d4d", "#2ee66b", "#ffd21f", "#3db8ff", "#ff66e0", "#ff9a2e", "#2ef2e0", "#b899ff")
_RGB = np.array([ImageColor.getrgb(colour) for colour in _COLOURS])
_GREY = "#b0b0b0"
_IMAGE_NAMES, _LABEL_NAMES = ("image", "img", "pixel_values"), ("label", "labels", "target", "1")
_SHORT = reprlib.Repr()
_SHORT.maxlist = _SHORT.maxtuple = 12

# What a user's field can raise when it has a known name, but not the usual form.
_ODD_FORM = (ValueError, TypeError, IndexError, OverflowError)


@dataclass(frozen=True)
class Legend:
    """How to read a loader's values."""

    side: int
    """The longer side of each picture."""
    classes: Sequence[str] = ()
    normalised: Sequence[tuple[list[float], list[float]]] = ()
    """The mean and the standard deviation of each Normalize, in order."""
    decode: Callable[[list[int]], str] | None = None

    def name(self, label: int) -> str:
        return (self.classes[label] if 0 <= label < len(self.classes) else "") or str(label)


def draw(sample: Any, legend: Legend) -> View:
    fields = fields_of(sample)
    images = [name for name, value in fields.items() if _is_image(name, value)]
    images.sort(key=lambda name: name not in _IMAGE_NAMES)
    pictures: list[Picture] = []
    for name in images[:_PICTURES]:
        if name not in fields:  # A mask, already drawn over the image.
            continue
        value = fields.pop(name)
        pixels, note = _pixels(value, legend if not pictures or value.ndim == 3 else Legend(legend.side))
        canvas = _fitted(Image.fromarray(pixels), legend.side)
        if not pictures:
            canvas = _annotated(canvas, pixels.shape[:2], fields, legend)
        pictures.append(Picture(name=name, about=_form(value) + note, url=_url(canvas)))
    label = _label(fields, legend) if pictures or "input_ids" not in fields else None
    texts = [Text(name=name, text=_text(name, value, legend)[:_CHARACTERS]) for name, value in fields.items()]
    return View(pictures=pictures, label=label, texts=texts)


def image_of(picture: Picture) -> Image.Image:
    return Image.open(io.BytesIO(base64.b64decode(picture.url.partition(",")[2])))


def _url(canvas: Image.Image) -> str:
    canvas.save(data := io.BytesIO(), "JPEG", quality=92, subsampling=0)
    return "data:image/jpeg;base64," + base64.b64encode(data.getvalue()).decode()


def _form(array: Array) -> str:
    return f"{array.dtype} {'×'.join(map(str, array.shape))}"


def _is_image(name: str, value: Any) -> bool:
    if not isinstance(value, np.ndarray) or value.dtype.kind not in "biuf" or not value.size:
        return False
    if name in ("boxes", "polygons", "text_polys", "masks"):
        return False
    least = 1 if name in _IMAGE_NAMES else 8
    if value.ndim == 3:
        return any(value.shape[axis] in (1, 3, 4) and min(np.delete(value.shape, axis)) >= least for axis in (0, 2))
    return value.ndim == 2 and min(value.shape) >= least


def _pixels(image: Array, legend: Legend) -> tuple[Array, str]:
    """Return H×W×3 uint8, and what was done to the values."""
    if image.ndim == 2:
        image = image[..., None]
    elif image.shape[0] in (1, 3, 4) and (image.shape[2] not in (1, 3, 4) or image.dtype.kind == "f"):
        image = image.transpose(1, 2, 0)
    note = ""
    if image.dtype != np.uint8:
        values: Array = image.astype(np.float32)
        steps = [step for step in legend.normalised if {*map(len, step)} <= {1, image.shape[2]}]
        if steps and image.dtype.kind == "f":
            for mean, std in reversed(steps):
                values = values * np.array(std, np.float32) + np.array(mean, np.float32)
            note = ", Normalize undone"
        finite = np.isfinite(values)
        values = np.where(finite, values, 0)
        low, high = float(values.min()), float(values.max())
        # RandomErasing's noise strays past 0 and 1 in a picture that is otherwise right.
        if (low < 0 or high > 1) and not (note and 0 <= np.median(values) <= 1.001):
            values = (values.astype(np.float64) - low) / ((high - low) or 1)
            note += f", stretched from {low:.3g} to {high:.3g}"
        note += "" if finite.all() else ", with NaN or infinity"
        image = np.rint(values.clip(0, 1) * 255).astype(np.uint8)
    return np.ascontiguousarray(image[..., :3] if image.shape[2] > 1 else image.repeat(3, 2)), note


def _fitted(image: Image.Image, side: int) -> Image.Image:
    """Small images keep their square pixels."""
    scale = side / max(image.size)
    size = max(1, round(image.width * scale)), max(1, round(image.height * scale))
    return image.resize(size, Image.Resampling.NEAREST if scale >= 2 else Image.Resampling.LANCZOS, reducing_gap=3)


def _annotated(canvas: Image.Image, shape: tuple[int, ...], fields: dict[str, Any], legend: Legend) -> Image.Image:
    """Draw masks, polygons and boxes, and take those that were drawn out of `fields`."""
    scale = np.array(canvas.size) / shape[::-1]
    for name in ("mask", "masks"):
        masks = fields.get(name)
        if isinstance(masks, np.ndarray) and masks.ndim in (2, 3) and masks.shape[-2:] == shape:
            with contextlib.suppress(*_ODD_FORM):
                canvas = _tinted(canvas, masks)
                del fields[name]
    pen = ImageDraw.Draw(canvas)
    for name in fields.keys() & {"polygons", "text_polys"}:
        with contextlib.suppress(*_ODD_FORM):
            _polygons(pen, fields[name], fields.get("ignore_tags", []), scale)
            del fields[name]
    if "boxes" in fields:
        with contextlib.suppress(*_ODD_FORM):
            _boxes(pen, fields["boxes"], fields.get("labels"), scale, legend)
            del fields["boxes"]
    return canvas


def _tinted(canvas: Image.Image, masks: Array) -> Image.Image:
    """Colour an H×W mask by its values, and N×H×W masks by their numbers."""
    sides = zip(masks.shape[-2:], canvas.size[::-1], strict=True)
    rows, columns = (((np.arange(new) + 0.5) * old / new).astype(np.intp) for old, new in sides)
    if masks.ndim == 2:
        numbers = np.nan_to_num(masks[rows[:, None], columns]).round().astype(np.int64)
    else:
        numbers = np.zeros(canvas.size[::-1], np.int64)
        for number, mask in enumerate(masks[:_MASKS], 1):
            numbers[mask[rows[:, None], columns] > 0.5] = number
    pixels = np.array(canvas)
    covered = numbers != 0
    pixels[covered] = (pixels[covered] + _RGB[(numbers[covered] - 1) % len(_RGB)]) // 2
    return Image.fromarray(pixels)


def _points(values: Any, scale: Array) -> Array:
    points: Array = np.nan_to_num(np.asarray(values, np.float64).reshape(-1, 2) * scale).clip(-1e4, 1e4)
    return points


def _polygons(pen: ImageDraw.ImageDraw, polygons: Any, ignored: Any, scale: Array) -> None:
    for number, polygon in enumerate(polygons[:_SHAPES]):
        points = _points(polygon, scale)[:_SHAPES].tolist()
        colour = _GREY if number < len(ignored) and ignored[number] else _COLOURS[1]
        pen.line(points + points[:1], colour, 2)


def _boxes(pen: ImageDraw.ImageDraw, boxes: Any, labels: Any, scale: Array, legend: Legend) -> None:
    corners = np.sort(_points(boxes, scale).reshape(-1, 2, 2), axis=1).reshape(-1, 4)
    named = np.shape(labels) == (len(corners),) and np.asarray(labels).dtype.kind in "iu"
    font = ImageFont.load_default(11)
    for number, box in enumerate(corners[:_SHAPES].tolist()):
        colour = _COLOURS[(int(labels[number]) if named else 0) % len(_COLOURS)]
        pen.rectangle(box, outline=colour, width=2)
        if named and box[2] - box[0] >= 20:
            name, at = " ".join(legend.name(int(labels[number]))[:24].split()), (box[0] + 2, box[1])
            pen.rectangle(pen.textbbox(at, name, font, stroke_width=2), colour)
            pen.text(at, name, "black", font)


def _label(fields: dict[str, Any], legend: Legend) -> str | None:
    """Name a class, a soft label's heaviest classes or a picture's objects, and take that field out of `fields`."""
    for name in _LABEL_NAMES:
        value = fields.get(name)
        if isinstance(value, str) and len(value) <= 100:
            return str(fields.pop(name))
        if not isinstance(value, int | np.ndarray):
            continue
        labels = np.asarray(value)
        if labels.dtype.kind in "iu" and labels.ndim <= 1 and (name != "1" or labels.size == 1):
            counts = Counter(labels.reshape(-1).tolist()).most_common(12)
            del fields[name]
            return ", ".join(f"{count}× " * (count > 1) + legend.name(label)[:200] for label, count in counts)
        if labels.dtype.kind == "f" and labels.ndim == 1 and labels.size > 1 and labels.min() >= 0:
            if abs(labels.sum(dtype=np.float64) - 1) > 1e-2:
                continue
            # Smoothing lifts every class alike, which says nothing about this picture.
            heaviest = [int(n) for n in np.argsort(-labels, kind="stable")[:3] if labels[n] > labels.min() + 0.005]
            del fields[name]
            shown = heaviest if heaviest and labels.size > 2 else np.argsort(-labels, kind="stable")[:2].tolist()
            return " + ".join(f"{legend.name(label)[:200]} {labels[label]:.2f}" for label in shown)
    return None


def _text(name: str, value: Any, legend: Legend) -> str:
    if isinstance(value, str):
        return value
    if not isinstance(value, np.ndarray):
        return _SHORT.repr(value)
    if legend.decode and name in ("input_ids", "labels") and value.ndim == 1 and value.dtype.kind in "iu":
        learned = value[value != IGNORED][:_TOKENS]
        with contextlib.suppress(Exception):  # An id outside the vocabulary: the library raises plain Exception.
            return legend.decode(learned.tolist())
    if not value.ndim:
        return str(value)
    return f"{_form(value)} {np.array2string(value, precision=3, threshold=16, max_line_width=_CHARACTERS)}"
