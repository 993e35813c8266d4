"""CIFAR-10 and CIFAR-100, in their binary form."""

import itertools

import numpy as np

from dataservice.config.context import Context
from dataservice.sources.file import File, join
from dataservice.sources.lines import read_lines
from dataservice.sources.small_images import SmallImages, first_present, unpacked
from dataservice.sources.storage import Storage
from dataservice_client.errors import ConfigError
from dataservice_client.wire import Array

_PIXEL_BYTES = 3 * 32 * 32
_OFFICIAL_BATCHES = 5


class Cifar10(SmallImages):
    """The binary version of CIFAR-10. Gives `image` and `label`.

    `root` holds `data_batch_1.bin` and the rest, or the folder `cifar-10-batches-bin`. `train: false` reads
    `test_batch.bin`.
    """

    def __init__(self, root: str, train: bool = True, *, context: Context) -> None:
        storage = Storage(context)
        names = ["data_batch_1.bin", "train_batch_1.bin"] if train else ["test_batch.bin"]
        files = [_first(storage, context.resolve(root), "cifar-10-batches-bin", names)]
        folder, _, name = files[0].path.rpartition("/")
        for number in itertools.count(2) if train else ():
            later = [name.replace("1", str(after)) for after in range(number, max(number, _OFFICIAL_BATCHES) + 1)]
            if not (file := first_present(storage, folder, later)):
                break
            if not file.path.endswith(later[0]):
                raise ConfigError(f"{join(folder, later[0])} is missing")
            files.append(file)
        self.classes = _names(storage, folder, "batches.meta.txt")
        self._save(storage, files, None, lambda: _parse(storage, files, label_bytes=1, label_at=0, classes=10))


class Cifar100(SmallImages):
    """The binary version of CIFAR-100. Gives `image` and `label`.

    `root` holds `train.bin` and `test.bin`, or the folder `cifar-100-binary`. `coarse` gives the 20 superclasses
    instead of the 100 classes.
    """

    def __init__(self, root: str, train: bool = True, coarse: bool = False, *, context: Context) -> None:
        storage = Storage(context)
        files = [_first(storage, context.resolve(root), "cifar-100-binary", ["train.bin" if train else "test.bin"])]
        kind, label_at, classes = ("coarse", 0, 20) if coarse else ("fine", 1, 100)
        self.classes = _names(storage, files[0].path.rpartition("/")[0], f"{kind}_label_names.txt")
        self._save(storage, files, kind, lambda: _parse(storage, files, 2, label_at, classes))


def _first(storage: Storage, root: str, folder: str, names: list[str]) -> File:
    if file := first_present(storage, root, [*names, *(f"{folder}/{name}" for name in names)]):
        return file
    raise ConfigError(
        f"{root} holds neither {names[0]} nor {folder}/{names[0]}; download the binary version, since the Python "
        "version is a pickle"
    )


def _names(storage: Storage, folder: str, name: str) -> list[str] | None:
    file = first_present(storage, folder, [name])
    return [line.strip() for _, line in read_lines(storage, file)] if file else None


def _parse(storage: Storage, files: list[File], label_bytes: int, label_at: int, classes: int) -> tuple[Array, Array]:
    parts, size = [], label_bytes + _PIXEL_BYTES
    for file in files:
        data = unpacked(storage, file)
        if not data or len(data) % size:
            raise ConfigError(f"{file.path} has {len(data)} bytes, which is not a whole number of {size}-byte records")
        parts.append(np.frombuffer(data, np.uint8).reshape(-1, size))
        for row in np.flatnonzero(parts[-1][:, label_at] >= classes):
            label = parts[-1][row, label_at]
            raise ConfigError(f"{file.path}, record {row}: the label is {label}, but there are {classes} classes")
    records = np.concatenate(parts)
    return np.ascontiguousarray(records[:, label_bytes:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)), records[
        :, label_at
    ]
