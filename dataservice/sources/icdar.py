"""ICDAR 2015 text detection, through DBNet's list files."""

import json
import math
import re
from typing import Any

from dataservice import hashing
from dataservice.config.context import Context, progress
from dataservice.sources.file import File, join
from dataservice.sources.index import Index, IndexWriter, checksum
from dataservice.sources.lines import line_error, listed_path, read_lines
from dataservice.sources.listing import FileTable, Listing
from dataservice.sources.storage import Storage
from dataservice.sources.text_images import FARTHEST, ImageMode, Paths, Steps, TextImages, list_files, split_line
from dataservice_client.errors import ConfigError

_READING = 1  # Raise it when a file would be read differently.


class ICDAR2015Dataset(TextImages):
    """Images with ICDAR's boxes. Gives `img`, `img_path`, `img_name`, `shape`, `text_polys`, `texts`, `ignore_tags`.

    `data_path` is a list file, a glob or several, of `image<TAB>ground truth`, both relative to `root`. A ground-truth
    file has one `x1,y1,...,x4,y4,text` a line. A box is ignored if its text is one of `ignore_tags` (default `*` and
    `###`) or it has no area. Every loader of this dataset runs `pre_processes`, drops the fields `filter_keys`, and
    then runs `transforms`. `img_mode` is RGB, BGR (or DBNet's BRG) or GRAY.
    """

    def __init__(
        self,
        data_path: Paths,
        img_mode: ImageMode = "RGB",
        pre_processes: Steps = None,
        filter_keys: list[str] | None = None,
        ignore_tags: list[str] | None = None,
        transforms: Steps = None,
        root: str = ".",
        *,
        context: Context,
    ) -> None:
        super().__init__(pre_processes, transforms, img_mode, filter_keys, ignore_tags, context)
        storage, root = Storage(context), context.resolve(root)
        lists = list_files(storage, "data_path", data_path)
        rows = [_row(file, number, line) for file in lists for number, line in read_lines(storage, file)]
        if not rows:
            raise ConfigError(f"{lists[0].path} lists no image")
        images = Listing.of(storage, root, [row[2] for row in rows])
        truths = Listing.of(storage, root, [row[3] for row in rows])
        for row in truths.missing[:1]:
            path, number, _, name = rows[row]
            raise line_error(path, number, f"there is no file {join(root, name)}; listed paths start at `root`")

        def build(writer: IndexWriter) -> None:
            records = []
            for file in truths.files():
                boxes = [_box(file, number, line) for number, line in read_lines(storage, file) if line.strip(",; \t")]
                records.append(json.dumps([[box[0] for box in boxes], [box[1] for box in boxes]]).encode())
                progress("reading ground truth", len(records), len(truths))
            images.save(writer)
            writer.add_records("regions", records)
            writer.meta["regions"] = checksum(b"".join(records))

        stored = hashing.digest(_READING, images.version, truths.version)
        self._index = Index.ensure(context, ["ICDAR2015Dataset", root, [file.path for file in lists]], stored, build)
        self._files = FileTable(storage, self._index, images)
        self.fingerprint = hashing.digest("ICDAR2015Dataset", images.fingerprint, self._index.meta["regions"])
        self.version = hashing.digest(stored, img_mode, self._dont_care)

    def read(self, index: int) -> dict[str, Any]:
        return self._sample(index, json.loads(self._index.record("regions", index)))


def _row(file: File, number: int, line: str) -> tuple[str, int, str, str]:
    names = [listed_path(name) for name in split_line(line) if name.strip()]
    if len(names) != 2:
        raise line_error(file.path, number, f"expected an image, a tab and its ground-truth file, not {line[:80]!r}")
    return file.path, number, names[0], names[1]


def _box(file: File, number: int, line: str) -> tuple[list[list[float]], str]:
    line = line.strip()
    separator = found[1] if (found := re.match(r"[^,;\s]+ *([,;\t])", line)) else None
    fields = line.split(separator, 8)
    try:
        numbers = [float(field) for field in fields[:8]]
    except ValueError:
        numbers = []
    if len(numbers) < 8 or not all(abs(value) <= FARTHEST for value in numbers):
        cause = f"expected x1,y1,x2,y2,x3,y3,x4,y4,text with numbers within ±{FARTHEST}, not {line[:80]!r}"
        raise line_error(file.path, number, cause)
    text = fields[8].strip() if len(fields) > 8 else ""
    if text != "###" and "###" in re.split(r'[,;"\t]', text):
        # Read as text, this would train on a region that is marked as illegible.
        cause = f"the text is {text[:80]!r}; write ### alone after the eight numbers, with no quotes or other column"
        raise line_error(file.path, number, cause)
    return _clockwise([numbers[at : at + 2] for at in range(0, 8, 2)]), text


def _clockwise(corners: list[list[float]]) -> list[list[float]]:
    """Order corners clockwise from the top left."""
    sums, differences = [x + y for x, y in corners], [y - x for x, y in corners]
    first = sums.index(min(sums))
    order = [first, differences.index(min(differences)), sums.index(max(sums)), differences.index(max(differences))]
    if len(set(order)) < 4:  # Near 45°, one corner is the extreme in two directions.
        x, y = (sum(values) / 4 for values in zip(*corners, strict=True))
        angles = [math.atan2(corner[1] - y, corner[0] - x) for corner in corners]
        order = sorted(range(4), key=lambda at: (angles[at] - angles[first]) % math.tau)
    return [corners[at] for at in order]
