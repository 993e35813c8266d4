"""Trains the examples' CNN with this loader and with torch's and torchvision's, and compares the test accuracies.

    python -m benchmarks.accuracy CIFAR_DIR

CIFAR_DIR holds the image folders `train` and `test`. It needs torchvision. The exit status says whether the two means
lie within seed noise of each other: a two-sided t-test at the 5% level.
"""

import argparse
import math
import statistics
import sys
from pathlib import Path
from typing import Any

import torch
import torchvision

import dataservice
from examples.cnn import TEST_TRANSFORMS, TRAIN_TRANSFORMS, small_cnn

BATCH, SEEDS = 50, (0, 1, 2)
T_CRITICAL = 2.776  # For 4 degrees of freedom.


def ours(root: Path, steps: list[dict[str, Any]], seed: int, shuffle: bool) -> Any:
    images = {"type": "ImageFolder", "args": {"root": root}}
    return dataservice.DataLoader(images, BATCH, shuffle, num_workers=1, transforms=steps, seed=seed)


def torchs(root: Path, steps: list[dict[str, Any]], seed: int, shuffle: bool) -> Any:
    made = [getattr(torchvision.transforms, step["type"])(**step.get("args", {})) for step in steps]
    images = torchvision.datasets.ImageFolder(root, torchvision.transforms.Compose(made))
    return torch.utils.data.DataLoader(
        images, BATCH, shuffle, num_workers=1, generator=torch.Generator().manual_seed(seed)
    )


def pair(batch: Any) -> Any:
    return batch.values() if isinstance(batch, dict) else batch


def accuracy(make: Any, root: Path, seed: int, epochs: int) -> float:
    train, test = make(root / "train", TRAIN_TRANSFORMS, seed, True), make(root / "test", TEST_TRANSFORMS, seed, False)
    torch.manual_seed(seed)
    model = small_cnn(len(train.dataset.classes))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.03, weight_decay=5e-4)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.03, total_steps=epochs * len(train))
    for _ in range(epochs):
        for images, labels in map(pair, train):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()
            schedule.step()
    model.eval()
    with torch.no_grad():
        right = sum(int((model(images).argmax(1) == labels).sum()) for images, labels in map(pair, test))
    return 100 * right / len(test.dataset)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("root", type=Path, metavar="CIFAR_DIR")
    parser.add_argument("--epochs", type=int, default=15)
    args = parser.parse_args()
    torch.set_num_threads(1)

    print("| Loader |", *(f"Seed {seed} |" for seed in SEEDS), "Mean ± standard deviation |")
    print("|---" * (len(SEEDS) + 2) + "|")
    results = []
    for name, make in (("dataservice", ours), ("torch and torchvision", torchs)):
        results.append(scores := [accuracy(make, args.root, seed, args.epochs) for seed in SEEDS])
        summary = f"{statistics.mean(scores):.1f} ± {statistics.stdev(scores):.1f}"
        print(f"| {name} |", *(f"{score:.1f}% |" for score in scores), f"{summary} |", flush=True)

    difference = statistics.mean(results[0]) - statistics.mean(results[1])
    noise = T_CRITICAL * math.sqrt(sum(map(statistics.variance, results)) / len(SEEDS))
    print(f"\nThe means differ by {difference:+.1f} points; seed noise allows ±{noise:.1f}.")
    return int(abs(difference) > noise)


if __name__ == "__main__":
    sys.exit(main())
