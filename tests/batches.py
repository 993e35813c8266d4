"""Makes pictures to serve, and compares what comes back."""

import hashlib
import shutil
from pathlib import Path

import numpy as np
from PIL import Image

from dataservice_client.tree import map_arrays

AUGMENT = [{"type": "RandomResizedCrop", "args": {"size": 48}}, {"type": "RandomHorizontalFlip"}]
MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
TO_FLOAT = [{"type": "ToTensor"}, {"type": "Normalize", "args": {"mean": MEAN, "std": STD}}]


def write_photos(root, count, seed=0):
    """Smooth JPEGs of many sizes, in three classes."""
    rng = np.random.default_rng(seed)
    for number in range(count):
        path = Path(root) / f"class{number % 3}" / f"{number:04}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        coarse = Image.fromarray(rng.integers(0, 256, (6, 6, 3), np.uint8))
        coarse.resize(tuple(rng.integers(60, 160, 2).tolist()), Image.Resampling.BICUBIC).save(path, quality=90)
    return sorted(Path(root).glob("*/*.jpg"))


def copy_user_code(folder):
    shutil.copy(Path(__file__).with_name("user_code.py"), folder)


def user(name, **args):
    return {"type": f"user_code.{name}", "args": args}


def digest(batch):
    described = map_arrays(
        lambda array: (array.dtype.str, array.shape, hashlib.sha1(array.tobytes()).hexdigest()), batch
    )
    return hashlib.sha1(repr(described).encode()).hexdigest()


def run(loader, epochs=1):
    """Return each batch's epoch, indices and digest."""
    return [(loader.info.epoch, loader.info.indices.tolist(), digest(batch)) for _ in range(epochs) for batch in loader]


def order(loader):
    return [loader.info.indices.tolist() for _ in loader]


def in_rank_order(ranks):
    """Join the ranks' lists of batches into the global sequence."""
    steps = max(map(len, ranks))
    return [
        index for step in range(steps) for batches in ranks for batch in batches[step : step + 1] for index in batch
    ]
