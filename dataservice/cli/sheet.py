"""Lays the pictures of a batch out as one contact sheet."""

import math
import textwrap

from PIL import Image, ImageDraw, ImageFont

from dataservice.cli.terminal import printable
from dataservice.server.pictures import image_of
from dataservice.server.replies import BatchPreview, PreviewRow

_GAP, _MARGIN, _LINE, _TEXT_WIDTH, _TEXT_LINES = 4, 16, 18, 720, 4
_PAPER, _TILE, _INK, _QUIET = "#ffffff", "#eef0f5", "#1a1d29", "#5f667a"
_FONT = ImageFont.load_default(13)


def _write(image: Image.Image, left: int, top: int, width: int, text: str, colour: str) -> None:
    """Write one line, cut off at `width`."""
    line = Image.new("RGB", (width, _LINE), _PAPER)
    ImageDraw.Draw(line).text((0, 1), printable(text[:400]).replace("×", "x"), colour, _FONT)
    image.paste(line, (left, top))


def _cell(row: PreviewRow, side: int) -> Image.Image:
    views = {name: view for name, view in (("original", row.original), ("result", row.result)) if view}
    pictures = [
        (picture.name if number else name, image_of(picture))
        for name, view in views.items()
        for number, picture in enumerate(view.pictures)
    ]
    label = next((view.label for view in reversed(views.values()) if view.label), "")
    lines = [(f"#{row.index} {label}" + ("" if row.valid else " (filler)"), _INK)]
    for name, view in views.items() if not pictures else ():
        for text in view.texts[:8]:
            wrapped = textwrap.wrap(f"{name} {text.name}: {text.text}", 105, max_lines=_TEXT_LINES, placeholder=" ...")
            lines += [(line, _QUIET if name == "original" else _INK) for line in wrapped]
    width, top = (len(pictures) * (side + _GAP) - _GAP, side + _LINE) if pictures else (_TEXT_WIDTH, 0)
    cell = Image.new("RGB", (width, top + len(lines) * _LINE), _PAPER)
    for number, (name, picture) in enumerate(pictures):
        left = number * (side + _GAP)
        cell.paste(_TILE, (left, 0, left + side, side))
        cell.paste(picture, (left + (side - picture.width) // 2, (side - picture.height) // 2))
        _write(cell, left, side, side, name, _QUIET)
    for number, (line, colour) in enumerate(lines):
        _write(cell, 0, top + number * _LINE, width, line, colour)
    return cell


def contact_sheet(batch: BatchPreview, side: int) -> Image.Image:
    cells = [_cell(row, side) for row in batch.rows]
    width, height = (max((cell.size[axis] for cell in cells), default=side) + _MARGIN for axis in (0, 1))
    columns = max(1, min(len(cells), round(math.sqrt(1.5 * len(cells) * height / width))))
    top = 2 * _MARGIN + _LINE
    sheet = Image.new("RGB", (_MARGIN + columns * width, top + math.ceil(len(cells) / columns) * height), _PAPER)
    title = f"{batch.loader}: epoch {batch.epoch}, step {batch.step}, rank {batch.rank} of {batch.world_size}"
    _write(sheet, _MARGIN, _MARGIN, sheet.width - _MARGIN, title, _INK)
    for number, cell in enumerate(cells):
        sheet.paste(cell, (_MARGIN + number % columns * width, top + number // columns * height))
    return sheet
