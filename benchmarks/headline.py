"""Times dataservice and its peers in one run, and writes the tables and the chart of docs/performance.md.

    python -m benchmarks.headline --photos IMAGE_FOLDER --small IMAGE_FOLDER_32x32 --peers FOLDER [--write]

benchmarks/environments.sh makes the peers' folder. Run it on a quiet Linux machine; a round takes about 14 minutes.
"""

import argparse
import re
import statistics
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks import memory, racing
from benchmarks.contestants import CORES
from benchmarks.racing import Result, race, race_ours

DOCS = Path(__file__).parents[1] / "docs"
COUNT = 4000
MEMORY_CAP = 1 << 30
HOST, HTTP, TORCH = "dataservice, same host", "dataservice, HTTP", "torch DataLoader"
OFF = "dataservice, cache off"
CHARTED = [HOST, HTTP, "dataservice, websocket", "tf.data, cached", "FFCV raw", OFF, "tf.data", "tf.data service"]
CHARTED += [TORCH, "DALI, CPU"]
TARGETS = [
    # What is compared, which figure, ours, the peer, and the ratio aimed for.
    ("Later epochs, same host", "later", HOST, "tf.data, cached", 2),
    ("", "later", HOST, "FFCV raw", 4),
    ("", "later", HOST, TORCH, 12),
    ("Later epochs, HTTP", "later", HTTP, "tf.data service", 5),
    ("", "later", HTTP, TORCH, 8),
    ("", "later", HTTP, "tf.data, cached", None),
    ("Later epochs, websocket", "later", "dataservice, websocket", TORCH, 5),
    ("", "later", "dataservice, websocket", "tf.data, cached", None),
    ("Later epochs, normalised float32, HTTP", "later", "dataservice, float32", "torch, float32", 7),
    ("First epoch, while the cache fills", "first", HOST, TORCH, 1.1),
    ("", "first", HOST, "tf.data, cached", None),
    ("", "first", HOST, "tf.data", None),
    ("First epoch, with pages from the host", "first", "dataservice, host's pages", "torch, host's pages", 1.1),
    ("", "first", "dataservice, host's pages", "tf.data, cached, host's pages", None),
    ("Cache off", "later", OFF, TORCH, 1.5),
    ("", "later", OFF, "tf.data", 1),
    ("Cache off, first epoch", "first", OFF, TORCH, None),
    ("", "first", OFF, "tf.data", None),
    ("Cache on disk, 1 GiB of memory", "later", "dataservice, disk cache", OFF, 2),
    ("12 megapixels, cache off, reduced decode", "later", "dataservice, 12 MP", "torch, 12 MP", 2),
    ("Resize(256) + CenterCrop(224), later epochs", "later", "dataservice, centre", "torch, centre", 20),
    ("timm recipe, cache off", "later", "dataservice, timm, cache off", "torch, timm", 1.5),
    ("timm recipe, later epochs", "later", "dataservice, timm", "torch, timm", 4),
    ("32×32, later epochs", "later", "dataservice, 32×32", "FFCV raw, 32×32", 2),
    ("", "later", "dataservice, 32×32", "torch, 32×32", 10),
    ("Four jobs, five epochs from cold", "overall", "dataservice, four jobs", "torch, four jobs", 5),
]


def entries(options: argparse.Namespace, notes: dict[str, float]) -> dict[str, Callable[[], Result]]:
    work, peers = options.work, options.peers
    photos = racing.copy_out(options.photos, work / "photos", COUNT)
    small = racing.copy_out(options.small, work / "small", 50_000)
    large = racing.large_photos(options.photos, work / "large", 256)
    off, ten, tiny = ["--cache-size", 0], {"epochs": 10}, {"work": "small", "batch": 256}
    unbacked = {"prepare": memory.let_go, "epochs": 2}

    def ours(root: Path = photos, flags: Any = (), **more: Any) -> Callable[[], Result]:
        return lambda: race_ours(root, flags, **{"transport": "shared", **more})

    def peer(loader: str, root: Path = photos, **more: Any) -> Callable[[], Result]:
        return lambda: race(peers / loader.split("-")[0] / "bin" / "python", loader, root, **more)

    def on_disk() -> Result:
        with tempfile.TemporaryDirectory(dir=work) as folder:
            result = race_ours(photos, ["--cache-dir", folder, "--cache-size", "4GiB"], cap=MEMORY_CAP, epochs=5)
            notes["disk"] = racing.disk_limit(Path(folder, "samples.cache"), result.cache["used"])
            return result

    return {
        TORCH: peer("torch", **ten),
        "tf.data, cached": peer("tf-cache", **ten),
        HOST: ours(**ten),
        HTTP: ours(transport="http", **ten),
        "dataservice, websocket": ours(transport="websocket", **ten),
        "FFCV raw": peer("ffcv", **ten),
        OFF: ours(flags=off, **ten),
        "tf.data": peer("tf", **ten),
        "tf.data service": peer("tf-service", **ten),
        "DALI, CPU": peer("dali", **ten),
        "dataservice, host's pages": ours(**unbacked),
        "torch, host's pages": peer("torch", **unbacked),
        "tf.data, cached, host's pages": peer("tf-cache", **unbacked),
        "dataservice, half cached": ours(flags=["--cache-size", racing.decoded_bytes(photos) // 2], **ten),
        "dataservice, disk cache": on_disk,
        "dataservice, float32": ours(work="float", transport="http", **ten),
        "torch, float32": peer("torch", work="float", epochs=3),
        "dataservice, centre": ours(work="centre", **ten),
        "torch, centre": peer("torch", work="centre", epochs=3),
        "dataservice, timm": ours(work="timm", epochs=6),
        "dataservice, timm, cache off": ours(flags=off, work="timm", epochs=3),
        "torch, timm": peer("torch", work="timm", epochs=3),
        "dataservice, 12 MP": ours(large, off, source={"decode_min_side": 750}, batch=16),
        "torch, 12 MP": peer("torch", large, batch=16, epochs=2),
        "dataservice, 32×32": ours(small, epochs=20, **tiny),
        "FFCV raw, 32×32": peer("ffcv", small, **ten, **tiny),
        "torch, 32×32": peer("torch", small, **tiny),
        "dataservice, four jobs": ours(jobs=4, epochs=5),
        "torch, four jobs": peer("torch", jobs=4, epochs=5),
    }


def table(*rows: Any) -> str:
    lines = ["| " + " | ".join(map(str, row)) + " |" for row in rows]
    return "\n".join([lines[0], "|---" * len(rows[0]) + "|", *lines[1:]])


def cache_of(name: str, result: Result) -> str:
    if not result.cache:
        return {"tf.data, cached": "whole set", "FFCV raw": "converted file"}.get(name, "none")
    if not result.cache["capacity"]:
        return "off"
    place = " on disk" if result.cache["on_disk"] else ""
    return f"{result.cache['used'] / 2**30:.1f} of {result.cache['capacity'] / 2**30:.1f} GiB{place}"


def report(results: dict[str, Result], notes: dict[str, float], server: dict[str, Any] | None) -> str:
    parts = []
    heading = ("Loader", "Cache", "First epoch", "Later epochs", "10 epochs", "CPU for an image", "Memory")
    rows = [
        (
            name,
            cache_of(name, r),
            f"{r.first:,.0f}",
            f"{r.later:,.0f}",
            f"{r.seconds:.1f} s",
            f"{r.cpu * 1000000.0:,.0f} µs",
            f"{r.memory / 2**30:.1f} GiB",
        )
        for name, r in results.items()
        if name in CHARTED
    ]
    parts += ["### RandomResizedCrop(224) and flip, in images a second", table(heading, *rows)]
    rows = []
    for what, figure, mine, other, target in TARGETS:
        if mine in results and other in results:
            ours, theirs = getattr(results[mine], figure), getattr(results[other], figure)
            remark = " (slower)" if ours < theirs else " (short)" if ours < theirs * (target or 0) else ""
            ratio, cache = f"{ours / theirs:.2f}×{remark}", cache_of(mine, results[mine])
            rows.append((what, cache, f"{ours:,.0f}", other, f"{theirs:,.0f}", ratio, f"{target}×" if target else ""))
    parts += ["### Ratios", table(("Work", "Our cache", "Ours", "Against", "Theirs", "Ratio", "Aim"), *rows)]
    facts = []
    if {"dataservice, half cached", HOST, OFF} <= results.keys():
        half = results["dataservice, half cached"]
        hits = half.cache["hits"] / (half.cache["hits"] + half.cache["misses"] - COUNT)
        predicted = 1 / (hits / results[HOST].later + (1 - hits) / results[OFF].later)
        facts.append(
            f"With room for half the set ({cache_of('', half)}), {hits:.0%} of later reads hit. That predicts "
            f"{predicted:,.0f} images a second; it ran at {half.later:,.0f}, or {half.later / predicted:.0%}."
        )
    if "disk" in notes:
        disk = results["dataservice, disk cache"]
        facts.append(
            f"The disk cache delivered {disk.later * disk.cache['used'] / COUNT / 1e9:.2f} GB/s of pixels; "
            f"the disk gave {notes['disk'] / 1e9:.2f} GB/s to direct random reads."
        )
    if server:
        held = [size / 1e6 for size in server["memory"]]
        facts += [
            f"A new client has its first batch after {server['warm'] * 1e3:.0f} ms from a warm cache, and after "
            f"{server['cold'] * 1e3:.0f} ms from a cold one (medians).",
            f"Outside the cache, server and workers hold {held[1]:.0f} MB (PSS) after 2 epochs, "
            f"{held[-1]:.0f} MB after 20, and {max(held):.0f} MB at most.",
        ]
    parts.append("\n".join(f"- {fact}" for fact in facts))
    if server:
        rows = [
            (
                name,
                f"{cost['batch'] * 1000000.0:,.0f} µs",
                f"{cost['byte'] * 1000000000.0:.3f} ns",
                f"{64 / cost['batch']:,.0f}",
                f"{cost['worker'] / cost['batch']:.1f}",
            )
            for name, cost in server["loop"].items()
        ]
        heading = ("Transport", "For a batch", "For a byte", "Ceiling, images a second", "Workers that reach it")
        parts += ["### The event loop's CPU, from a warm cache", table(heading, *rows)]
    return "\n\n".join(parts)


def chart(results: dict[str, Result]) -> str:
    bars = sorted(((results[name].later, name) for name in CHARTED if name in results), reverse=True)
    shapes = ['<text x="10" y="22" font-weight="bold">Images a second after the first epoch</text>']
    for row, (rate, name) in enumerate(bars):
        top, width = 38 + 26 * row, 440 * rate / bars[0][0]
        colour = "#2563eb" if name.startswith("dataservice") else "#9ca3af"
        shapes += [
            f'<text x="180" y="{top + 14}" text-anchor="end">{name}</text>',
            f'<rect x="190" y="{top}" width="{width:.0f}" height="19" fill="{colour}"/>',
            f'<text x="{196 + width:.0f}" y="{top + 14}">{rate:,.0f}</text>',
        ]
    size = f'width="700" height="{48 + 26 * len(bars)}"'
    frame = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    return "\n".join([frame, f'<rect {size} fill="white"/>', *shapes, "</svg>\n"])


def median(runs: list[Result]) -> Result:
    figures = {name: statistics.median(getattr(run, name) for run in runs) for name in vars(runs[0]) if name != "cache"}
    return Result(**figures, cache=runs[-1].cache)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("photos", "small", "peers"):
        parser.add_argument(f"--{name}", type=Path, required=True)
    parser.add_argument("--work", type=Path, default=Path(tempfile.gettempdir(), "dataservice-benchmark"))
    parser.add_argument("--only", default="", help="a regular expression for the contestants' names")
    parser.add_argument("--rounds", type=int, default=1, help="take each figure's median over this many")
    parser.add_argument("--write", action="store_true", help="update docs/performance.md and its chart")
    options = parser.parse_args()
    notes: dict[str, float] = {}
    chosen = {name: run for name, run in entries(options, notes).items() if re.search(options.only, name)}
    runs: dict[str, list[Result]] = {name: [] for name in chosen}
    for _ in range(options.rounds):
        for name, run in chosen.items():
            runs[name].append(result := run())
            print(f"{name}: {result.first:,.0f} then {result.later:,.0f} a second on {CORES} cores", file=sys.stderr)
    results = {name: median(each) for name, each in runs.items()}
    server = racing.latency_and_memory(options.work / "photos") if re.search(options.only, "server") else None
    print(text := report(results, notes, server))
    if options.write:
        page = (DOCS / "performance.md").read_text()
        marked = re.compile(r"(?<=<!-- headline -->\n).*(?=<!-- /headline -->)", re.DOTALL)
        (DOCS / "performance.md").write_text(marked.sub(lambda _: f"{text}\n", page))
        (DOCS / "performance.svg").write_text(chart(results))


if __name__ == "__main__":
    main()
