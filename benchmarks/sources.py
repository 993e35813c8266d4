"""Times the sources through the client, beside their peers, and prints Markdown tables.

    python benchmarks/sources.py --images PHOTOS --peer-python PYTHON

PYTHON needs torchvision, datasets and webdataset; without it those rows are left out, as is S3 without `weed` on PATH.
"""

import argparse
import asyncio
import io
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

sys.path[0] = str(Path(__file__).resolve().parents[1])

from benchmarks.memory import make_resident  # noqa: E402

WORKERS = 2
PHOTOS = 3000
TOKENS = 1024
DELAY = 0.030
RUNS = 2  # A first epoch is the best of so many, each from nothing.
AUGMENT = [
    {"type": "RandomResizedCrop", "args": {"size": 224}},
    {"type": "RandomHorizontalFlip"},
    {"type": "PILToTensor"},
]


def steady_rate(loader, count, seconds=1.0):
    """Samples a second over whole epochs, after one that is not timed."""
    for _ in loader:
        pass
    epochs, began = 0, time.perf_counter()
    while time.perf_counter() - began < seconds:
        for _ in loader:
            pass
        epochs += 1
    return epochs * count / (time.perf_counter() - began)


def register(server, name, kind, **args):
    server.request("PUT", f"/datasets/{name}", json={"type": kind, "args": args}).raise_for_status()
    return name


def first_epoch(server, name, kind, **args):
    """Images a second, from before the data is indexed to the end of the first epoch."""
    make_resident()
    began = time.perf_counter()
    with server.client(register(server, name, kind, **args), batch_size=64, shuffle=True, transforms=AUGMENT) as loader:
        assert sum(len(batch["image"]) for batch in loader) == PHOTOS
        rate = PHOTOS / (time.perf_counter() - began)
    server.request("DELETE", f"/datasets/{name}")
    return rate


def table(header, rows):
    print(f"\n| {' | '.join(header)} |\n|{'---|' * len(header)}")
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)


def jpeg(height, width, seed):
    coarse = np.random.default_rng(seed).integers(0, 256, (height // 4, width // 4, 3), np.uint8)
    data = io.BytesIO()
    Image.fromarray(coarse).resize((width, height)).save(data, "JPEG", quality=90)
    return data.getvalue()


def packed(images):
    """The same labelled images as Parquet and as four tar shards."""
    from tests.sources.making import parquet, tar

    columns = {"image": [{"bytes": data, "path": None} for data in images], "label": np.arange(len(images)) % 10}
    files = {"images.parquet": parquet(columns, row_group_size=500)}
    for number, part in enumerate(np.array_split(np.arange(len(images)), 4)):
        members = (
            (f"{at}.{end}", data) for at in part for end, data in (("jpg", images[at]), ("cls", b"%d" % (at % 10)))
        )
        files[f"{number}.tar"] = tar(dict(members))
    return files


def every_source(folder, count):
    """Write `count` small samples in every format, and return each source's type, arguments and loader options."""
    from tests.sources.making import idx, npy, write

    random, distinct = np.random.default_rng(0), [jpeg(64, 64, seed) for seed in range(50)]
    images = {f"img/{at % 10}/{at}.jpg": distinct[at % 50] for at in range(count)}
    labels, pixels = np.arange(count) % 10, random.integers(0, 256, (count, 3072), np.uint8)
    coco = {
        "images": [{"id": at, "file_name": name} for at, name in enumerate(images)],
        "annotations": [{"image_id": at // 4, "category_id": 1, "bbox": [1, 2, 3, 4]} for at in range(4 * count)],
        "categories": [{"id": 1, "name": "thing"}],
    }
    files = {
        "list.txt": "".join(f"{name}\t{at % 10}\n" for at, name in enumerate(images)),
        "data_batch_1.bin": np.column_stack([labels.astype(np.uint8), pixels]).tobytes(),
        "train-images-idx3-ubyte": idx(pixels[:, :784].reshape(-1, 28, 28)),
        "train-labels-idx1-ubyte": idx(labels),
        "x.npy": npy(random.random((count, 256), np.float32)),
        "y.npy": npy(labels),
        "tokens.bin": random.integers(0, 50_000, count * TOKENS, np.uint16).tobytes(),
        "table.csv": "a,b,text,label\n" + "".join(f"{at}.5,{at},row {at},{at % 10}\n" for at in range(count)),
        "lines.jsonl": "".join(json.dumps({"text": f"row {at} " * 40, "label": at % 10}) + "\n" for at in range(count)),
        "coco.json": json.dumps(coco),
    }
    write(folder, images | files | packed(list(images.values())))
    return {
        "ImageFolder": {"root": f"{folder}/img"},
        "ListFile": {"path": f"{folder}/list.txt"},
        "Parquet": {"path": f"{folder}/images.parquet"},
        "WebDataset": {"path": f"{folder}/*.tar"},
        "Coco": {"annotations": f"{folder}/coco.json", "root": str(folder)},
        "Cifar10": {"root": str(folder)},
        "Mnist": {"root": str(folder)},
        "Arrays": {"fields": {"x": f"{folder}/x.npy", "label": f"{folder}/y.npy"}},
        "Tokens": {"path": f"{folder}/tokens.bin", "sequence_length": TOKENS},
        "Csv": {"path": f"{folder}/table.csv"},
        "Jsonl": {"path": f"{folder}/lines.jsonl"},
    }


def peer_rate(python, name, folder):
    offline = {"HF_HOME": str(folder / "hf"), "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    shutil.rmtree(folder / "hf", ignore_errors=True)
    os.sync()
    command = [python, __file__, "--peer", name, str(folder)]
    done = subprocess.run(command, env=os.environ | offline, capture_output=True, text=True, timeout=120)
    if done.returncode:
        sys.exit(f"the peer {name} failed:\n{done.stderr}")
    return float(done.stdout.split()[-1])


def compared(case, ours, name, theirs, target):
    return [case, f"{ours:,.0f}", name, f"{theirs:,.0f}", f"{ours / theirs:.2f}×", target]


def scaling(work, _):
    from tests.servers import Server

    sizes = (3000, 30_000)
    specs = {count: every_source(work / str(count), count) for count in sizes}
    with Server(work / "server", None, "--cache-size=0", f"--data-root={work}", workers=WORKERS) as server:

        def rate(kind, count, batch_size):
            name = register(server, f"{kind}-{count}", kind, **specs[count][kind])
            with server.client(name, batch_size=batch_size, shuffle=True) as loader:
                return steady_rate(loader, count)

        def row(kind):
            small, large = (1e6 / rate(kind, count, 256) for count in sizes)
            return [kind, f"{small:.1f}", f"{large:.1f}", f"{large / small:.2f}"]

        table(
            ["Source, cache off", *(f"µs a sample at {count:,}" for count in sizes), "Ratio"], map(row, specs[sizes[0]])
        )

        def against_torch(kind):
            theirs = peer_rate(sys.executable, kind, work / str(sizes[1]))
            return compared(kind, rate(kind, sizes[1], 64), "torch DataLoader", theirs, "3×")

        header = ["Batch 64, later epochs", "Samples a second", "Peer", "Its rate", "Ratio", "Target"]
        table(header, map(against_torch, ("Tokens", "Arrays")))


def photographs(work, options):
    import psutil

    from tests.servers import Server
    from tests.sources.making import write
    from tests.sources.stores import Seaweed, s3_environment

    found = (
        sorted(path for path in options.images.rglob("*") if path.suffix.lower() in (".jpg", ".jpeg"))
        if options.images
        else []
    )
    distinct = [path.read_bytes() for path in found[:PHOTOS]] or [jpeg(376, 500, seed) for seed in range(50)]
    images = [distinct[at % len(distinct)] for at in range(PHOTOS)]
    loose = {f"{at % 10}/{at}.jpg": data for at, data in enumerate(images)}
    write(work / "loose", loose)
    write(work / "warm", dict(list(loose.items())[:256]))
    write(work, packed(images))

    def measure_once(name, kind, env=None, workers=WORKERS, **args):
        flags = f"--data-root={work}", "--data-root=s3://data"
        shutil.rmtree(work / "server", ignore_errors=True)
        os.sync()
        with Server(work / "server", None, *flags, workers=workers, env=env) as server:
            warm = register(server, "warm", "ImageFolder", root=str(work / "warm"))
            with server.client(warm, batch_size=64, transforms=AUGMENT) as loader:
                list(loader)
            return first_epoch(server, name, kind, **args)

    def measure(*arguments, **args):
        return max(measure_once(*arguments, **args) for _ in range(RUNS))

    def rows():
        for kind, peer, path in (("Parquet", "datasets", "images.parquet"), ("WebDataset", "webdataset", "*.tar")):
            if options.peer_python:
                ours = measure(kind, kind, path=str(work / path))
                yield compared(
                    kind, ours, peer, max(peer_rate(options.peer_python, peer, work) for _ in range(RUNS)), "1×"
                )
        if not shutil.which("weed"):
            return
        (work / "seaweed").mkdir()
        cores = sorted(os.sched_getaffinity(0))
        seaweed = Seaweed(work / "seaweed", shutil.which("weed"))
        with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
            command = [sys.executable, __file__, "--delay", str(listener.fileno()), str(seaweed.port)]
            proxy = subprocess.Popen(command, pass_fds=[listener.fileno()])
            env = s3_environment(f"http://127.0.0.1:{listener.getsockname()[1]}")
        try:
            url = seaweed.put("loose", loose)

            def against_disk(case, workers):
                local = measure("disk", "ImageFolder", None, workers, root=str(work / "loose"))
                remote = measure("s3", "ImageFolder", env, workers, root=url)
                return compared(f"S3, 30 ms added, {case}", remote, "local disk", local, "0.7×")

            yield against_disk("the store on the same cores", WORKERS)
            # A real store takes none of its reader's CPU.
            for process in (seaweed.process, proxy):
                for thread in psutil.Process(process.pid).threads():
                    os.sched_setaffinity(thread.id, cores[1:])
            os.sched_setaffinity(0, cores[:1])
            yield against_disk("one core each for us and the store", 1)
        finally:
            os.sched_setaffinity(0, cores)
            proxy.kill()
            proxy.wait()
            seaweed.stop()

    table(["First epoch, with indexing", "Images a second", "Peer", "Its rate", "Ratio", "Target"], rows())


def restart(work, options):
    from tests.servers import Server

    for label in range(options.files // 1000):
        (folder := work / "tree" / f"n{label:08}").mkdir(parents=True)
        for number in range(1000):
            os.close(os.open(f"{folder}/{folder.name}_{number}.JPEG", os.O_CREAT | os.O_WRONLY))
    os.sync()

    def ready(root):
        config = {"datasets": {"tree": {"type": "ImageFolder", "args": {"root": str(root)}}}}
        began = time.perf_counter()
        with Server(work / "server", config, workers=WORKERS) as server, server.client("tree") as loader:
            assert len(loader)
            return f"{time.perf_counter() - began:.1f} s"

    first, again = ready(work / "tree"), ready(work / "tree")
    size = sum(path.stat().st_size for path in (work / "server").rglob("*.index"))
    rows = [
        ["First start, until the dataset is ready", first, ""],
        ["Restart, until the dataset is ready", again, "3 s"],
        ["The same with 1,000 files", ready(folder), ""],
        ["Index, bytes a file", f"{size / options.files:.0f}", "150"],
    ]
    table([f"{options.files:,} files", "Measured", "Target"], rows)


def run_peer(name, folder):
    import torch
    from torch.utils.data import DataLoader

    if name in ("Tokens", "Arrays"):
        tokens = np.memmap(f"{folder}/tokens.bin", np.uint16, "r").reshape(-1, TOKENS)
        x, y = (np.load(f"{folder}/{field}.npy", mmap_mode="r") for field in "xy")

        class Mapped:
            def __len__(self):
                return len(y)

            def __getitem__(self, index):
                if name == "Tokens":
                    return {"tokens": torch.from_numpy(tokens[index].astype(np.int64))}
                return {"x": torch.from_numpy(np.array(x[index])), "label": y[index]}

        options = {"num_workers": WORKERS, "persistent_workers": True, "multiprocessing_context": "fork"}
        return steady_rate(DataLoader(Mapped(), 64, shuffle=True, **options), len(y), 2)

    from torchvision.io import decode_image
    from torchvision.transforms import v2

    library = __import__(name)
    augment = v2.Compose([v2.RandomResizedCrop(224), v2.RandomHorizontalFlip()])

    def picture(data):
        return augment(decode_image(torch.frombuffer(bytearray(data), dtype=torch.uint8), "RGB"))

    make_resident()
    began = time.perf_counter()
    if name == "datasets":
        rows = library.Dataset.from_parquet(f"{folder}/images.parquet").cast_column(
            "image", library.Image(decode=False)
        )
        rows.set_transform(lambda batch: {**batch, "image": [picture(image["bytes"]) for image in batch["image"]]})
    else:
        shards = library.WebDataset(f"{folder}/{{0..3}}.tar", shardshuffle=4).shuffle(500)
        rows = shards.map(lambda sample: {"image": picture(sample["jpg"]), "label": int(sample["cls"])})
    loader = DataLoader(rows, 64, shuffle=name == "datasets", num_workers=WORKERS, multiprocessing_context="fork")
    assert sum(len(batch["image"]) for batch in loader) == PHOTOS
    return PHOTOS / (time.perf_counter() - began)


async def run_delay(descriptor, port):
    """Pass connections on to a port, holding back each request, for ten minutes at most."""
    loop = asyncio.get_running_loop()

    class Side(asyncio.Protocol):
        def __init__(self, other=None):
            self.other = other

        def connection_made(self, transport):
            self.transport = transport
            self.linked = None if self.other else loop.create_task(self.link())

        async def link(self):
            _, self.other = await loop.create_connection(lambda: Side(self), "127.0.0.1", port)

        def data_received(self, data):
            if self.linked:
                loop.call_later(DELAY, self.linked.add_done_callback, lambda _: self.send(data))
            else:
                self.send(data)

        def send(self, data):
            if not self.other.transport.is_closing():
                self.other.transport.write(data)

        def connection_lost(self, _):
            if self.other:
                self.other.transport.close()

    await loop.create_server(Side, sock=socket.socket(fileno=descriptor), backlog=1024)
    await asyncio.sleep(600)


def main():
    parts = {"scaling": scaling, "photographs": photographs, "restart": restart}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--images", type=Path, help="a folder of JPEG photographs (default: generated ones)")
    parser.add_argument("--peer-python")
    parser.add_argument("--files", type=int, default=1_000_000, help="how many files the restart finds")
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--peer", nargs=2, help=argparse.SUPPRESS)
    parser.add_argument("--delay", nargs=2, type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.peer:
        print(run_peer(*options.peer))
    elif options.delay:
        import uvloop

        uvloop.run(run_delay(*options.delay))
    else:
        for name in [options.only] if options.only else parts:
            with tempfile.TemporaryDirectory() as work:
                parts[name](Path(work), options)


if __name__ == "__main__":
    main()
