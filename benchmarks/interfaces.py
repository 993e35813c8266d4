"""Times every source, transform, sampler and collate through each interface, on a small and a large input.

    python -m benchmarks.interfaces [--only REGEX]

Figures are wall-clock microseconds for a sample, with 2 workers, a warm cache and batches of 64. The batch route is
asked for one batch at a time, so it has no prefetch. The run takes about five minutes.
"""

import argparse
import contextlib
import http.client
import itertools
import json
import os
import re
import tempfile
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import sources, transforms
from dataservice import DataLoader
from dataservice_client.buffers import Buffers
from tests.servers import Server
from tests.sources.making import npy, write

BATCH, SECONDS = 64, 0.25
Case = tuple[str, str, dict[str, Any], dict[str, Any]]
"""What is timed, the size of its input, its dataset, and its loader's options."""


def spec(name: str, args: dict[str, Any]) -> dict[str, Any]:
    nested = {"transforms": [spec(*each) for each in args["transforms"]]} if "transforms" in args else {}
    return {"type": name, "args": {**args, **nested, **({"num_classes": 10} if name == "Mixup" else {})}}


def cases(folder: Path) -> Iterator[Case]:
    for count in (700, 20_000):
        for kind, args in sources.every_source(folder / f"sources-{count}", count).items():
            collate = {"collate_fn": "PadCollate"} if kind == "Coco" else {}
            yield kind, f"{count:,} samples", spec(kind, args), {"shuffle": True, **collate}
    for height, width in ((40, 56), (480, 640)):
        root = folder / f"images-{height}"
        write(root, {f"{at % 10}/{at}.jpg": sources.jpeg(height, width, at % 8) for at in range(4 * BATCH)})
        for title, steps in transforms.cases(height).items():
            options = {"transforms": [spec(*step) for step in steps if step[0] != "Mixup"]}
            options["batch_transforms"] = [spec(*step) for step in steps if step[0] == "Mixup"]
            yield title, f"{height}×{width}", spec("ImageFolder", {"root": str(root)}), options
    for count in (3000, 300_000):
        rng = np.random.default_rng(0)
        texts = (json.dumps({"input_ids": [7] * length}) for length in rng.integers(5, 60, count).tolist())
        write(folder, {f"labels-{count}.npy": npy(np.arange(count) % 50), f"{count}.jsonl": "\n".join(texts)})
        rows = spec("Arrays", {"fields": {"label": str(folder / f"labels-{count}.npy")}})
        ragged = spec("Jsonl", {"path": str(folder / f"{count}.jsonl")})
        some, size = rng.permutation(count)[: count // 2].tolist(), f"{count:,} samples"
        samplers = {
            **{name: {} for name in ("SequentialSampler", "RandomSampler", "ClassBalancedSampler")},
            **{name: {"indices": some} for name in ("SubsetSampler", "SubsetRandomSampler")},
            "WeightedRandomSampler": {"weights": rng.random(count).round(3).tolist()},
            "PKSampler": {"num_val": count // 100},
            "DistributedSampler": {"num_shards": 2, "shard_id": 0},
        }
        for name, args in samplers.items():
            yield name, size, rows, {"sampler": spec(name, args)}
        for name in ("BatchSampler", "DistributedBatchSampler", "CyclicSampler", "SingleRoundSampler"):
            yield name, size, rows, {"batch_sampler": spec(name, {"shuffle": True})}
        yield "LengthBucketSampler", size, ragged, {"sampler": "LengthBucketSampler", "collate_fn": "PadCollate"}
        yield "Packing", size, ragged, {"pack": {"length": 256}, "shuffle": True}
        yield "PadCollate", size, ragged, {"collate_fn": "PadCollate"}
        yield "ICDARCollectFN", size, rows, {"collate_fn": "ICDARCollectFN"}


def cost(batches: Iterable[Any]) -> float:
    """Microseconds a sample, from the third batch on."""
    iterator = iter(batches)
    list(itertools.islice(iterator, 3))
    began = time.perf_counter()
    for count, _ in enumerate(iterator, start=1):
        if (spent := time.perf_counter() - began) > SECONDS and count >= 6:
            return spent / count / BATCH * 1e6
    raise AssertionError("the batches never end")


def streamed(loader: Any, *, warm: bool = False) -> float:
    with loader:
        for _ in itertools.islice(loader, 400 * warm):
            pass
        return cost(itertools.chain.from_iterable(itertools.repeat(loader)))


def routed(server: Server) -> float:
    """Read into reused memory, as the other interfaces do: joining a large body costs more than serving it."""
    buffers = Buffers()

    def get(step: int) -> None:
        connection.request("GET", f"/loaders/timed/batches/{step % 4}?epoch={step // 4}")
        with connection.getresponse() as reply:
            assert reply.status == 200, reply.read()
            reply.readinto(buffers.take(reply.length))

    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", server.port)) as connection:
        return cost(map(get, itertools.count()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", default="")
    only = parser.parse_args().only
    with tempfile.TemporaryDirectory() as name, Server(Path(name, "server"), None, "--data-root", name) as server:
        os.environ["DATASERVICE_STATE_DIR"] = str(server.folder / ".state")

        def row(title: str, size: str, dataset: dict[str, Any], options: dict[str, Any]) -> list[str]:
            options = {"batch_size": BATCH, **options}
            server.request("PUT", "/datasets/data", json=dataset).raise_for_status()
            server.request("PUT", "/loaders/timed", json={"dataset": "data", **options}).raise_for_status()
            ways = ("shared", "http", "websocket")
            costs = [streamed(server.client("timed", transport=way), warm=way == "shared") for way in ways]
            costs += [streamed(DataLoader(dataset, num_workers=2, framework="numpy", **options), warm=True)]
            return [title, size, *(f"{each:,.1f}" for each in (*costs, routed(server)))]

        header = ["Component", "Input", "Same host", "HTTP", "Websocket", "Embedded", "Batch route"]
        sources.table(header, (row(*case) for case in cases(Path(name)) if re.search(only, case[0])))


if __name__ == "__main__":
    main()
