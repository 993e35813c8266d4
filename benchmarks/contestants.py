"""Runs one loader on one workload, in that loader's own environment, and prints when each epoch ended.

It prints "ready", waits for a line, runs, prints its result as JSON, and waits for its input to close, so that the
caller can start several together and measure each one's memory. Every loader gets all the cores.
"""

import argparse
import json
import os
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np

Epoch = Callable[[], Iterable[Any]]
"""Starts an epoch, and yields each batch's images."""

CORES = len(os.sched_getaffinity(0))
STATISTICS = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
CROP = [("RandomResizedCrop", {"size": 224}), ("RandomHorizontalFlip", {})]
FLOATS = [("ToTensor", {}), ("Normalize", STATISTICS)]
WORK: dict[str, list[tuple[str, dict[str, Any]]]] = {
    "crop": CROP,
    "float": CROP + FLOATS,
    "centre": [("Resize", {"size": 256}), ("CenterCrop", {"size": 224})],
    "timm": [
        ("RandomResizedCrop", {"size": 224, "interpolation": 3}),
        ("RandomHorizontalFlip", {}),
        ("RandAugment", {}),
        *FLOATS,
        ("RandomErasing", {"p": 0.25, "value": "random"}),
    ],
    "small": [("RandomCrop", {"size": 32, "padding": 4}), ("RandomHorizontalFlip", {})],
}
CLASSES = 1000


def open_rgb(path: str) -> Any:
    from PIL import Image

    return Image.open(path).convert("RGB")


def dataservice(job: argparse.Namespace) -> Epoch:
    from dataservice_client import DataLoaderClient

    mixup = {"type": "Mixup", "args": {"mixup_alpha": 0.8, "cutmix_alpha": 1.0, "num_classes": CLASSES}}
    loader = DataLoaderClient(
        job.url,
        "images",
        batch_size=job.batch,
        shuffle=True,
        seed=job.seed,
        transforms=[{"type": name, "args": args} for name, args in WORK[job.work]],
        batch_transforms=[mixup] if job.work == "timm" else [],
        transport=job.transport,
    )
    return lambda: (batch["image"] for batch in loader)


def torch(job: argparse.Namespace) -> Epoch:
    """torchvision v2 on decoded tensors; 32×32 images are decoded beforehand and use PIL, as its CIFAR-10 does."""
    import torch
    import torchvision
    from torchvision.transforms import v2

    collate = torch.utils.data.default_collate
    if job.work == "small":
        steps = [getattr(torchvision.transforms, name)(**args) for name, args in [*WORK["small"], ("PILToTensor", {})]]
        read = {path: open_rgb(path) for path in job.files}.__getitem__
    else:
        to_float = v2.ToDtype(torch.float32, scale=True)
        steps = [to_float if name == "ToTensor" else getattr(v2, name)(**args) for name, args in WORK[job.work]]

        def read(path: str) -> Any:
            return torchvision.io.decode_image(path, mode="RGB")

    mix = v2.RandomChoice([v2.MixUp(alpha=0.8, num_classes=CLASSES), v2.CutMix(alpha=1.0, num_classes=CLASSES)])
    compose = torchvision.transforms.Compose if job.work == "small" else v2.Compose
    loader = torch.utils.data.DataLoader(
        torchvision.datasets.ImageFolder(job.root, compose(steps), loader=read),
        job.batch,
        shuffle=True,
        num_workers=CORES,
        persistent_workers=True,
        collate_fn=(lambda samples: mix(*collate(samples))) if job.work == "timm" else collate,
    )
    return lambda: (batch[0] for batch in loader)


def tf_data(job: argparse.Namespace) -> Epoch:
    """TensorFlow's default resize does not antialias, and its cache is shuffled only within 512 images."""
    import tensorflow as tf

    def box(shape: Any) -> Any:
        limits = {"area_range": (0.08, 1), "aspect_ratio_range": (0.75, 4 / 3), "max_attempts": 10}
        anywhere = {"min_object_covered": 0, "use_image_if_no_bounding_boxes": True}
        return tf.image.sample_distorted_bounding_box(shape, tf.zeros([0, 0, 4]), **limits, **anywhere)[:2]

    def resize_and_flip(crop: Any) -> Any:
        return tf.cast(tf.image.random_flip_left_right(tf.image.resize(crop, [224, 224])), tf.uint8)

    def from_file(path: Any) -> Any:
        jpeg = tf.io.read_file(path)
        corner, extent = box(tf.io.extract_jpeg_shape(jpeg))
        return resize_and_flip(tf.io.decode_and_crop_jpeg(jpeg, [corner[0], corner[1], extent[0], extent[1]], 3))

    def from_pixels(pixels: Any) -> Any:
        return resize_and_flip(tf.ensure_shape(tf.slice(pixels, *box(tf.shape(pixels))), [None, None, 3]))

    paths = tf.data.Dataset.from_tensor_slices(job.files)
    if job.loader == "tf-cache":
        decoded = paths.map(lambda path: tf.io.decode_jpeg(tf.io.read_file(path), 3), CORES)
        images = decoded.cache().shuffle(512).map(from_pixels, CORES)
    else:
        images = paths.shuffle(len(job.files)).map(from_file, CORES)
    batches = images.batch(job.batch).prefetch(4)
    if job.loader == "tf-service":
        service = tf.data.experimental.service
        job.dispatcher = service.DispatchServer()
        job.worker = service.WorkerServer(service.WorkerConfig(job.dispatcher.target.removeprefix("grpc://")))
        over_grpc = {"compression": None, "data_transfer_protocol": "grpc", "target_workers": "ANY"}
        batches = batches.apply(service.distribute("parallel_epochs", job.dispatcher.target, **over_grpc)).prefetch(4)
    return lambda: iter(batches)


def ffcv(job: argparse.Namespace) -> Epoch:
    """Raw pixels in FFCV's own file. Writing that file is not timed."""
    from ffcv import fields, transforms
    from ffcv.fields import decoders
    from ffcv.loader import Loader, OrderOption
    from ffcv.writer import DatasetWriter

    converted = Path(job.root).with_suffix(".beton")
    if not converted.exists():
        layout = {"image": fields.RGBImageField(write_mode="raw"), "label": fields.IntField()}
        rows = [(np.asarray(open_rgb(path)), 0) for path in job.files]
        DatasetWriter(str(converted), layout, page_size=1 << 24).from_indexed_dataset(rows)
        del rows
    if job.work == "small":
        image = [decoders.SimpleRGBImageDecoder(), transforms.RandomTranslate(4)]
    else:
        image = [decoders.RandomResizedCropRGBImageDecoder((224, 224))]
    pipelines = {"image": [*image, transforms.RandomHorizontalFlip()], "label": [decoders.IntDecoder()]}
    loader = Loader(str(converted), job.batch, num_workers=CORES, order=OrderOption.RANDOM, pipelines=pipelines)
    return lambda: (batch[0] for batch in loader)


def dali(job: argparse.Namespace) -> Epoch:
    from nvidia.dali import Pipeline, fn

    with (pipeline := Pipeline(job.batch, CORES, device_id=None)):
        jpegs, labels = fn.readers.file(file_root=job.root, random_shuffle=True, initial_fill=256)
        crops = fn.resize(fn.decoders.image_random_crop(jpegs, device="cpu"), size=[224, 224])
        pipeline.set_outputs(fn.flip(crops, horizontal=fn.random.coin_flip()), labels)
    pipeline.build()
    return lambda: (pipeline.run()[0] for _ in range(len(job.files) // job.batch))


LOADERS = {"dataservice": dataservice, "torch": torch, "ffcv": ffcv, "dali": dali}
LOADERS |= dict.fromkeys(("tf", "tf-cache", "tf-service"), tf_data)


def busy_seconds() -> float:
    """The CPU time of the whole machine, which takes in servers, workers and the kernel."""
    user, nice, system, _, _, irq, softirq = map(int, Path("/proc/stat").read_text().split()[1:8])
    return (user + nice + system + irq + softirq) / os.sysconf("SC_CLK_TCK")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("loader", choices=LOADERS)
    parser.add_argument("root")
    parser.add_argument("--work", choices=WORK, default="crop")
    for name, default in {"epochs": 4, "batch": 64, "seed": 0, "url": "", "transport": "auto"}.items():
        parser.add_argument(f"--{name}", type=type(default), default=default)
    job = parser.parse_args()
    job.files = sorted(map(str, Path(job.root).glob("*/*")))
    epoch = LOADERS[job.loader](job)
    print("ready", flush=True)
    sys.stdin.readline()
    epochs = []
    for _ in range(job.epochs):
        began, busy, images = time.monotonic(), busy_seconds(), 0
        for batch in epoch():
            images, ended = images + len(batch), time.monotonic()  # An iterator's shutdown is not counted.
        epochs.append({"images": images, "began": began, "ended": ended, "cpu": busy_seconds() - busy})
    print(json.dumps(epochs), flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    main()
