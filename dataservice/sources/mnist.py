"""MNIST and the datasets that copy its files."""

import math
import struct

import numpy as np

from dataservice.config.context import Context
from dataservice.sources.file import File
from dataservice.sources.small_images import SmallImages, first_present, unpacked
from dataservice.sources.storage import Storage
from dataservice_client.errors import ConfigError
from dataservice_client.wire import Array

_FOLDERS = ("", "raw/", "MNIST/raw/", "FashionMNIST/raw/", "KMNIST/raw/")


class Mnist(SmallImages):
    """MNIST, Fashion-MNIST or KMNIST, as idx files, gzipped or not. Gives `image` (grey, as RGB) and `label`.

    `root` holds `train-images-idx3-ubyte` and its labels, or is the root that torchvision downloaded to.
    `train: false` reads the `t10k` files.
    """

    def __init__(self, root: str, train: bool = True, *, context: Context) -> None:
        storage, split = Storage(context), "train" if train else "t10k"
        images = _find(storage, context.resolve(root), _FOLDERS, f"{split}-images", 3)
        labels = _find(storage, images.path.rpartition("/")[0], ("",), f"{split}-labels", 1)

        def parse() -> tuple[Array, Array]:
            pixels, classes = _idx(storage, images, 3), _idx(storage, labels, 1)
            if len(pixels) != len(classes):
                raise ConfigError(f"{images.path} has {len(pixels)} images, but {labels.path} {len(classes)} labels")
            return pixels, classes

        self._save(storage, [images, labels], None, parse)


def _find(storage: Storage, root: str, folders: tuple[str, ...], stem: str, axes: int) -> File:
    names = [f"{folder}{stem}{mark}idx{axes}-ubyte{end}" for folder in folders for mark in "-." for end in ("", ".gz")]
    if file := first_present(storage, root, names):
        return file
    raise ConfigError(f"{root} holds no {names[0]}, with or without .gz")


def _idx(storage: Storage, file: File, axes: int) -> Array:
    data, header = unpacked(storage, file), 4 + 4 * axes
    if data[:4] != bytes([0, 0, 8, axes]) or len(data) < header:
        raise ConfigError(f"{file.path} is not an idx file of bytes with {axes} axes")
    shape = struct.unpack_from(f">{axes}I", data, 4)
    if len(data) - header != math.prod(shape) or 0 in shape:
        raise ConfigError(f"{file.path} declares the shape {shape}, but holds {len(data) - header} values")
    return np.frombuffer(data, np.uint8, offset=header).reshape(shape)
