"""Measures what docs/reliability.md promises, and prints its table.

    python -m benchmarks.reliability [--minutes 10] [--seed 0] [chaos streams soak health sigterm paths fuzz]

Every server is a real process on loopback. The exit status is 1 if a promise is broken. Linux only.
"""

import argparse
import itertools
import re
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from PIL import Image

from benchmarks import loads
from tests.batches import write_photos
from tests.reliability import chaos as storms
from tests.reliability.fuzzing import fuzz as schemathesis
from tests.reliability.fuzzing import odd_components
from tests.reliability.rigs import MIB, TRANSPORTS, family, file_bytes, own_bytes
from tests.servers import Server, eventually

FAULTS = {"worker kill": 80, "worker stop": 20, "cut": 86, "silence": 4, "server kill": 10}


def photos(folder, count=2048):
    if not (folder / "photos").exists():
        write_photos(folder / "photos", count)
    return storms.config(folder / "photos")


def chaos(folder, options):
    write_photos(folder / "few", 100)
    for transport in TRANSPORTS:
        with Server(folder / transport, storms.config(folder / "few")) as server:
            outcome = storms.storm(server, transport, FAULTS, options.seed)
        equal = sum(ours == calm for ours, calm in zip(outcome.digests, outcome.calm, strict=True))
        found = f"{outcome.faults.total()} faults in {outcome.steps} steps, {outcome.reconnects} reconnections"
        yield f"Chaos, {transport}", f"{found}; {equal} of 4 digests equal the calm run's", equal == storms.RANKS


def streams(folder, options):
    for memory in (2048, 256):
        with Server(folder / "streams", photos(folder), "--memory", f"{memory}MiB") as server:
            held, batches, cache, own = [], [], [], []
            with loads.beside(loads.many_ranks, server.url, 256, 20) as load:
                while not load.done():
                    held.append(len(server.get("/streams")))
                    batches.append(file_bytes(server, "batches") // MIB)
                    cache.append(file_bytes(server, "cache") // MIB)
                    own.append(own_bytes(server) // MIB)
                    time.sleep(0.2)
                steps, reconnects = load.result()
        found = (
            f"{max(held)} open at once, {steps} steps each, {reconnects} reconnections; at most {max(batches)} of "
            f"{memory // 4} MiB of batches, {max(cache)} of {memory * 3 // 4} MiB of cache, "
            f"{max(own)} MiB in the processes"
        )
        # The smaller budget cannot hold one batch for each, so there the streams take turns.
        kept = max(batches) <= memory // 4 and (max(held) == 256 or memory == 256)
        yield f"256 streams, `--memory {memory}MiB`", found, kept


def soak(folder, options):
    with Server(folder / "soak", photos(folder)) as server:
        samples = []
        with loads.beside(loads.coming_and_going, server.url, 60 * options.minutes) as load:
            while not load.done():
                descriptors = sum(process.num_fds() for process in family(server))
                samples.append((own_bytes(server) / MIB, file_bytes(server, "batches") / MIB, descriptors))
                time.sleep(1)
            opened, batches = load.result()
        restarts = server.get("/pools")[0]["restarts"]
    fifth = len(samples) // 5
    early, late = (
        [statistics.median(each) for each in zip(*part, strict=True)]
        for part in (samples[fifth : 2 * fifth], samples[-fifth:])
    )
    found = (
        f"{opened:,} streams, {batches:,} batches, {restarts} workers replaced; from the second fifth to the last, "
        f"{early[0]:.0f} → {late[0]:.0f} MiB in the processes, {early[1]:.0f} → {late[1]:.0f} MiB of batches, "
        f"{early[2]:.0f} → {late[2]:.0f} descriptors"
    )
    flat = all(after <= before * 1.05 for before, after in zip(early, late, strict=True))
    yield f"Soak, {options.minutes:g} minutes", found, flat


def _latency(what, server, work):
    waits = sorted(loads.probe(server.port, work.done))
    work.result()
    median, tail, worst = (1000 * waits[int(share * (len(waits) - 1))] for share in (0.5, 0.99, 1))
    return (
        f"`/healthz` {what}",
        f"median {median:.1f} ms, 99% {tail:.0f} ms, worst {worst:.0f} ms of {len(waits):,}",
        worst < 100,
    )


def _long_list(folder, count):
    """A list file with `count` different paths, which links lead to a thousand tiny pictures."""
    root = folder / "listed"
    if not root.exists():
        (root / "pictures").mkdir(parents=True)
        for number in range(1000):
            Image.new("RGB", (8, 8), (number % 256, 0, 0)).save(root / "pictures" / f"{number}.jpg")
        for number in range(count // 1000):
            (root / f"part{number}").symlink_to("pictures")
        (root / "list.txt").write_text("".join(f"part{n // 1000}/{n % 1000}.jpg {n % 10}\n" for n in range(count)))
    return {"type": "ListFile", "args": {"path": str(root / "list.txt"), "root": str(root)}}


def health(folder, options):
    config = photos(folder)
    config["datasets"] |= {"long": _long_list(folder, 2_000_000), "many": {"type": "Demo", "args": {"length": 1 << 21}}}
    with Server(folder / "health", config, "--cache-size", 0) as server, ThreadPoolExecutor() as threads:
        with loads.beside(loads.flat_out, server.url, 10) as load:
            eventually(lambda: len(server.get("/streams")) == len(TRANSPORTS))
            yield _latency("under three streams at full speed", server, load)
        (folder / "listed" / "list.txt").touch()
        refresh = threads.submit(lambda: server.request("POST", "/datasets/long/refresh").raise_for_status())
        yield _latency("while two million paths are indexed", server, refresh)
        with loads.beside(loads.large_requests, server.url, 1_281_167) as load:
            yield _latency("under requests of 1.28 million indices", server, load)


def sigterm(folder, options):
    server = Server(folder / "sigterm", photos(folder))
    stalled = [iter(server.client("train", transport=each, batch_size=64)) for each in TRANSPORTS]
    for batches in stalled:
        next(batches)
    with server, loads.beside(loads.flat_out, server.url, 3, True):
        eventually(lambda: len(server.get("/streams")) == 2 * len(TRANSPORTS))
        began = time.monotonic()
        server.process.terminate()
        status = server.process.wait(30)
        seconds = time.monotonic() - began
    yield (
        "SIGTERM with three running and three stalled streams",
        f"exit status {status} after {seconds:.1f} s",
        status == 0 and seconds < 10,
    )


def paths(folder, options):
    config = {"datasets": {"long": _long_list(folder, 2_000_000)}}
    server = Server(folder / "paths", config, "--cache-size", 0, workers=4)
    with server, server.client("long", batch_size=1000, shuffle=True) as loader:
        sizes = [own_bytes(server) // MIB for _ in itertools.islice(loader, 99, None, 100)]
    yield (
        "One pass over two million paths, 4 workers",
        f"{sizes[0]} → {sizes[-1]} MiB in the processes",
        sizes[-1] < 1.1 * sizes[0],
    )


def fuzz(folder, options):
    finished, log = schemathesis(folder / "fuzz", 150, options.seed, "examples,coverage,fuzzing")
    sound = finished.returncode == 0 and "Traceback" not in log
    if not sound:
        print(finished.stdout, log, file=sys.stderr)
    count = re.search(r"(\d+) generated", finished.stdout)
    yield "schemathesis", f"{count[1] if count else 0} requests, {'no' if sound else 'some'} 5xx", sound
    write_photos(folder / "ten", 10)
    with Server(folder / "odd", storms.config(folder / "ten")) as server:
        failures = odd_components(server, 4000, options.seed)
    for failure in failures:
        print(*failure, file=sys.stderr)
    yield "Components with odd arguments", f"4,000 specs, {len(failures) or 'no'} 5xx", not failures


def main():
    parts = {part.__name__: part for part in (chaos, streams, soak, health, sigterm, paths, fuzz)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", help="default: all")
    parser.add_argument("--minutes", type=float, default=10, help="of the soak")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if unknown := set(options.parts) - parts.keys():
        parser.error(f"there is no part {unknown.pop()!r}; choose from {', '.join(parts)}")
    print("| Trial | Result | Promise kept |\n|---|---|---|", flush=True)
    broken = False
    with tempfile.TemporaryDirectory() as folder:
        for name in options.parts or parts:
            for trial, result, kept in parts[name](Path(folder), options):
                print(f"| {trial} | {result} | {'yes' if kept else '**no**'} |", flush=True)
                broken |= not kept
    return int(broken)


if __name__ == "__main__":
    sys.exit(main())
