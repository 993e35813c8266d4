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
import numpy as np
import psutil

from dataservice.config.context import Bound, Context
from dataservice.config.specs import Component
from dataservice.engine import operations
from dataservice.engine.budget import tune_malloc
from dataservice.engine.rows import Faults, Rows
from dataservice.engine.stages import compile_stages, run_stages
from dataservice.hashing import derive
from dataservice.sources.base import Source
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


def pipeline_alone(dataset: dict[str, Any], folder: Path, images: list[Path]) -> list[float]:
    """Time the steps that DBNet's dataset runs, from the decoded image to floats: no collation or transport."""
    source = Source.build(Bound(Component(**dataset), Context(folder / "state", folder)))
    stages = compile_stages(operations.arrange(operations.build(source.defaults()["transforms"])))
    decoded, faults, rounds = [source[index] for index in range(len(images))], Faults("icdar", source, False), []
    for epoch in range(ROUNDS + 1):
        began = time.thread_time()
        for position in np.arange(SAMPLES)[:, None]:
            rows = Rows(position, derive(epoch, position), position, [decoded[position[0] % len(decoded)]], faults)
            run_stages(stages, rows, lambda index, sample, window: sample)
        spent, bare = (time.thread_time() - began) / SAMPLES * 1000, imread_milliseconds(images)
        rounds.append([spent, bare, spent / bare])
    return [statistics.median(column) for column in zip(*rounds[1:], strict=True)]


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
    tune_malloc(map_from=None, keep=512 << 20)  # Or imread may get fresh pages each time, and seem twice as slow.
    print("| Transport | Batch | Server | Workers | Client | Total | `cv2.imread` | Ratio |\n" + "|---" * 8 + "|")
    with tempfile.TemporaryDirectory() as scratch:
        rows = itertools.islice(itertools.cycle(images), SAMPLES)
        Path(scratch, "list.txt").write_text("".join(f"{one}\t{folder}/gt/gt_{one.stem}.txt\n" for one in rows))
        dataset = {"type": "ICDAR2015Dataset", "args": {"data_path": "list.txt", **DATASET_ARGS}}
        alone = " | ".join(f"{figure:.2f}" for figure in pipeline_alone(dataset, Path(scratch), images))
        print(f"| none: the pipeline alone | 1 | | | | {alone} |")
        with Server(scratch, {"datasets": {"icdar": dataset}}, "--cache-size=1GiB", workers=options.workers) as server:
            for transport, batch_size in itertools.product(options.transport, options.batch_size):
                figures = measure(server, images, batch_size, transport)
                print(f"| {transport} | {batch_size} | " + " | ".join(f"{figure:.2f}" for figure in figures) + " |")


if __name__ == "__main__":
    main()
