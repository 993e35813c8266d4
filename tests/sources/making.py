"""Small files in each format, and sources over them."""

import io
import json
import pickle
import tarfile

import numpy as np
from PIL import Image

from dataservice.config.context import Bound
from dataservice.config.specs import Component
from dataservice.sources.base import Source


def build(context, type, **args):
    """Construct a source from a spec, and return the copy that a worker would get."""
    return pickle.loads(pickle.dumps(Source.build(Bound(Component(type=type, args=args), context))))


def png(shade):
    data = io.BytesIO()
    Image.new("RGB", (6, 4), (shade, shade, shade)).save(data, "PNG", compress_level=0)
    return data.getvalue()


def npy(array):
    data = io.BytesIO()
    np.save(data, array)
    return data.getvalue()


def tar(members, mode="w", **options):
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode=mode, **options) as archive:
        for name, contents in members.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(contents)
            archive.addfile(entry, io.BytesIO(contents))
    return data.getvalue()


def shard(shades, mode="w"):
    pairs = [{f"{shade}.png": png(shade), f"{shade}.cls": b"%d" % (shade % 3)} for shade in shades]
    return tar({name: data for pair in pairs for name, data in pair.items()}, mode)


def parquet(columns, **options):
    import pyarrow
    import pyarrow.parquet

    data = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table(columns), data, **options)
    return data.getvalue()


def megatron(sequences, dtype="<u2", code=8):
    """Return the bytes of the .bin and of the .idx."""
    lengths = np.array(list(map(len, sequences)), "<i4")
    offsets = (np.cumsum(lengths, dtype="<i8") - lengths) * np.dtype(dtype).itemsize
    counts = np.array([len(lengths), len(lengths) + 1], "<u8")
    header = b"MMIDIDX\0\0" + (1).to_bytes(8, "little") + bytes([code]) + counts.tobytes()
    documents = np.arange(len(lengths) + 1, dtype="<i8")
    return np.concatenate(sequences).astype(dtype).tobytes(), b"".join(
        map(bytes, (header, lengths, offsets, documents))
    )


def idx(array):
    return bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.astype(np.uint8).tobytes()


def write(folder, files):
    for name, contents in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(contents.encode() if isinstance(contents, str) else contents)
    return folder


def rows(source):
    """Every sample as plain values, with a picture as its shade."""

    def plain(name, value):
        return int(value.flat[0]) if name == "image" else value.tolist() if hasattr(value, "tolist") else value

    return [{name: plain(name, value) for name, value in source[index].items()} for index in range(len(source))]


def formats(seed=0):
    """For each type: files of six samples, and its arguments, in which `@` stands for the folder that holds them.

    Another `seed` changes the first file's contents and labels, and keeps the sizes of most.
    """
    shades = [10 * (number + 1) + seed for number in range(6)]
    labels = [shade % 3 for shade in shades]
    pictures = {f"img/{number}.png": png(shade) for number, shade in enumerate(shades)}
    named = list(zip(pictures, labels, strict=True))
    grey = np.broadcast_to(np.array(shades, np.uint8)[:, None, None], (6, 32, 32))
    records = np.concatenate([np.array(labels, np.uint8)[:, None], np.tile(grey.reshape(6, -1), 3)], 1)
    tokens, index = megatron([np.arange(4) + shade for shade in shades])
    coco = {
        "images": [{"id": number, "file_name": name} for number, name in enumerate(pictures)],
        "annotations": [
            {"image_id": at, "category_id": label, "bbox": [1, 1, 2, 2]} for at, label in enumerate(labels)
        ],
        "categories": [{"id": label, "name": f"class {label}"} for label in range(3)],
    }
    embedded = [{"bytes": png(shade), "path": None} for shade in shades]
    return {
        "ImageFolder": ({f"{at % 3}/{at}.png": png(shade) for at, shade in enumerate(shades)}, {"root": "@"}),
        "ListFile": ({**pictures, "l.txt": "".join(f"{a}\t{b}\n" for a, b in named)}, {"path": "@/l.txt"}),
        "Cifar10": ({"data_batch_1.bin": records.tobytes()}, {"root": "@"}),
        "Cifar100": ({"train.bin": np.concatenate([records[:, :1], records], 1).tobytes()}, {"root": "@"}),
        "Mnist": (
            {"train-images-idx3-ubyte": idx(grey[:, :4, :4]), "train-labels-idx1-ubyte": idx(np.array(labels))},
            {"root": "@"},
        ),
        "Arrays": (
            {"x.npy": npy(grey[:, :4, :4, None].repeat(3, 3)), "y.npy": npy(np.array(labels, np.int8))},
            {"fields": {"label": "@/y.npy", "image": "@/x.npy"}},
        ),
        "Parquet": ({"t.parquet": parquet({"label": labels, "image": embedded})}, {"path": "@/t.parquet"}),
        "Csv": ({"t.csv": "x,label\n" + "".join(f"{x}.5,{x % 3}\n" for x in shades)}, {"path": "@/t.csv"}),
        "Jsonl": (
            {"r.jsonl": "".join(f'{{"text": "n{x}", "label": {x % 3}}}\n' for x in shades)},
            {"path": "@/r.jsonl"},
        ),
        "WebDataset": ({"0.tar": shard(shades[:4]), "1.tar": shard(shades[4:], "w:gz")}, {"path": "@/{0..1}.tar"}),
        "Tokens": ({"t.bin": tokens, "t.idx": index}, {"path": "@/t.bin", "sequence_length": 4}),
        "Coco": ({**pictures, "a.json": json.dumps(coco)}, {"annotations": "@/a.json", "root": "@"}),
    }


def at(folder, args):
    return json.loads(json.dumps(args).replace("@", str(folder)))


TYPES = [
    "ImageFolder",
    "ListFile",
    "Cifar10",
    "Cifar100",
    "Mnist",
    "Arrays",
    "Parquet",
    "Csv",
    "Jsonl",
    "WebDataset",
    "Tokens",
    "Coco",
]
