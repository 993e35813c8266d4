"""Costs DBNet's training pipeline, through the client and with a warm cache, against a bare `cv2.imread`.

    python -m benchmarks.text_detection ICDAR_FOLDER [--batch-size 1 16] [--transport shared http]

The folder holds ICDAR 2015's `img/img_1.jpg` and `gt/gt_img_1.txt`. Figures are CPU milliseconds a sample, summed over
the server, its workers and the client, which ends with float32 images and four float32 maps of its own. Each is the
median of several rounds, and every round times `cv2.imread` too.
"""

import argparse
import itertools
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import cv2
import psutil

from tests.servers import Server

ROUNDS, SAMPLES = 5, 240
DATASET_ARGS = {
    "pre_processes": [
        "IaaAugment",
        {"type": "EastRandomCropData", "args": {"size": [640, 640]}},
        "MakeBorderMap",
        "MakeShrinkMap",
    ],
    "transforms": [
        "ToTensor",
        {"type": "Normalize", "args": {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}},
    ],
    "filter_keys": ["img_path", "img_name", "text_polys", "texts", "ignore_tags", "shape"],
}


def cpu_seconds(server: psutil.Process) -> list[float]:
    """Return the time used so far by the server, its workers and this process."""
    workers = sum(sum(child.cpu_times()[:2]) for child in server.children(recursive=True))
    return [sum(server.cpu_times()[:2]), workers, time.process_time()]


def imread_milliseconds(images: list[Path]) -> float:
    began = time.thread_time()
    for image in itertools.islice(itertools.cycle(images), 60):
        cv2.imread(str(image))
    return (time.thread_time() - began) / 60 * 1000


def measure(server: Any, images: list[Path], batch_size: int, transport: str) -> list[float]:
    process, rounds = psutil.Process(server.process.pid), []
    with server.client("icdar", batch_size=batch_size, shuffle=True, transport=transport) as loader:
        for _ in range(ROUNDS + 1):
            before = cpu_seconds(process)
            count = sum(len(batch["img"]) for batch in loader)
            time.sleep(0.5)  # The prefetch for the next epoch is paid for here, and is over before imread runs.
            parts = [(after - began) / count * 1000 for after, began in zip(cpu_seconds(process), before, strict=True)]
            bare = imread_milliseconds(images)
            rounds.append([*parts, sum(parts), bare, sum(parts) / bare])
    return [statistics.median(column) for column in zip(*rounds[1:], strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--batch-size", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--transport", nargs="+", default=["shared", "http"])
    parser.add_argument("--workers", type=int, default=2)
    options = parser.parse_args()
    folder = options.folder.absolute()
    images = sorted((folder / "img").glob("*.jpg"))[:SAMPLES]
    cv2.setNumThreads(1)
    print("| Transport | Batch | Server | Workers | Client | Total | `cv2.imread` | Ratio |\n" + "|---" * 8 + "|")
    with tempfile.TemporaryDirectory() as scratch:
        rows = itertools.islice(itertools.cycle(images), SAMPLES)
        Path(scratch, "list.txt").write_text("".join(f"{one}\t{folder}/gt/gt_{one.stem}.txt\n" for one in rows))
        dataset = {"type": "ICDAR2015Dataset", "args": {"data_path": "list.txt", **DATASET_ARGS}}
        with Server(scratch, {"datasets": {"icdar": dataset}}, "--cache-size=1GiB", workers=options.workers) as server:
            for transport, batch_size in itertools.product(options.transport, options.batch_size):
                figures = measure(server, images, batch_size, transport)
                print(f"| {transport} | {batch_size} | " + " | ".join(f"{figure:.2f}" for figure in figures) + " |")


if __name__ == "__main__":
    main()
