"""Times unchanged datasets under torch's DataLoader and under this one, and what the client costs a trainer.

    python -m benchmarks.user_code [--workers N]

Each loader runs one epoch to warm up; then they take turns, and the median epoch counts, with its start-up.
"""

import argparse
import contextlib
import io
import itertools
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

import dataservice
from tests.servers import Server

BATCH, ROUNDS = 64, 3


class Cheap(torch.utils.data.Dataset):
    """A row of a tensor and a label."""

    def __init__(self) -> None:
        self.rows = torch.rand(40_000, 32)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Any:
        return self.rows[index], index % 10


class Heavy(torch.utils.data.Dataset):
    """Decodes a 500×375 JPEG with Pillow, crops it at random, and gives 3×224×224 float32."""

    def __init__(self) -> None:
        pixels = np.random.default_rng(0).integers(0, 256, (94, 125, 3), np.uint8)
        Image.fromarray(pixels).resize((500, 375)).save(file := io.BytesIO(), "JPEG", quality=90)
        self.jpeg = file.getvalue()

    def __len__(self) -> int:
        return 1024

    def __getitem__(self, index: int) -> Any:
        left, top = torch.randint(75, (2,)).tolist()
        image = Image.open(io.BytesIO(self.jpeg)).resize((224, 224), Image.BILINEAR, (left, top, left + 400, top + 300))
        return torch.from_numpy(np.array(image)).permute(2, 0, 1).contiguous().float().div(255), index % 10


def samples_a_second(loader: Iterable[Any]) -> float:
    began = time.perf_counter()
    return sum(len(labels) for _, labels in loader) / (time.perf_counter() - began)


def race(dataset: Any, server: Server, workers: int) -> dict[str, float]:
    usual = {"batch_size": BATCH, "shuffle": True}
    loaders = {
        "torch": torch.utils.data.DataLoader(dataset, num_workers=workers, **usual),
        "torch, persistent workers": torch.utils.data.DataLoader(
            dataset, num_workers=workers, persistent_workers=True, **usual
        ),
        "`dataservice.DataLoader`": dataservice.DataLoader(dataset, num_workers=workers, **usual),
        "served": server.client(type(dataset).__name__, framework="torch", **usual),
        "torch, no workers": torch.utils.data.DataLoader(dataset, **usual),
        "`dataservice.DataLoader`, no workers": dataservice.DataLoader(dataset, **usual),
    }
    rates: dict[str, list[float]] = {name: [] for name in loaders}
    for _ in range(1 + ROUNDS):
        for name, loader in loaders.items():
            rates[name].append(samples_a_second(loader))
            if name == "served":  # Or the server would read ahead into the next epoch, on another loader's time.
                loader.close()
            time.sleep(0.2)
    return {name: statistics.median(measured[1:]) for name, measured in rates.items()}


def megabytes_a_second(server: Server, *, busy: bool) -> float:
    """Receive 9.6 MB batches over HTTP, perhaps beside a thread that only gives up the GIL when it is made to."""
    done = threading.Event()

    def spin() -> None:
        while busy and not done.is_set():
            pass

    with server.client("Large", batch_size=BATCH, transport="http") as loader, contextlib.ExitStack() as stack:
        batches = iter(loader)
        for _ in itertools.islice(batches, 20):
            pass
        stack.callback(done.set)
        threading.Thread(target=spin).start()
        began, before = time.perf_counter(), loader.stats.bytes
        while time.perf_counter() - began < 4:
            next(batches)
        return (loader.stats.bytes - before) / (time.perf_counter() - began) / 1e6


class Large:
    image = np.ones((224, 224, 3), np.uint8)

    def __len__(self) -> int:
        return 10**8

    def __getitem__(self, index: int) -> Any:
        return self.image


def import_seconds() -> float:
    script = "import time; began = time.perf_counter(); import dataservice_client; print(time.perf_counter() - began)"
    return statistics.median(float(subprocess.check_output([sys.executable, "-c", script])) for _ in range(ROUNDS))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--workers", type=int, default=2)
    workers = parser.parse_args().workers
    torch.set_num_threads(1)

    names = "Cheap", "Heavy", "Large"
    config = {"datasets": {name: {"type": f"benchmarks.user_code.{name}"} for name in names}}
    found = {"PYTHONPATH": str(Path(__file__).resolve().parents[1])}
    with tempfile.TemporaryDirectory() as folder, Server(folder, config, workers=workers, env=found) as server:
        columns = [race(dataset, server, workers) for dataset in (Cheap(), Heavy())]
        print(f"| Samples a second, {workers} workers | Cheap | Heavy |\n|---|---|---|")
        for name in columns[0]:
            against = "torch, no workers" if "no workers" in name else "torch"
            print(f"| {name} |", *(f"{rates[name]:,.0f} ({rates[name] / rates[against]:.2f}×) |" for rates in columns))
        print("\n| The client | |\n|---|---|")
        print(f"| HTTP | {megabytes_a_second(server, busy=False):,.0f} MB/s |")
        print(f"| HTTP, beside a thread that holds the GIL | {megabytes_a_second(server, busy=True):,.0f} MB/s |")
    print(f"| `import dataservice_client`, NumPy included | {import_seconds():.2f} s |")


if __name__ == "__main__":
    main()
