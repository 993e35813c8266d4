import itertools
import json
import os
import time

import httpx
import numpy as np
import pytest

from dataservice.engine.cache_file import START, CacheFile
from dataservice_client import DatasetChanged
from tests.batches import AUGMENT, digest, run, write_photos
from tests.reliability.rigs import MIB, assert_no_crash_in_the_log, file_bytes
from tests.servers import Server, eventually


def config(photos):
    return {
        "datasets": {"photos": {"type": "ImageFolder", "args": {"root": photos}}},
        "loaders": {"train": {"dataset": "photos", "batch_size": 8, "shuffle": True, "transforms": AUGMENT}},
    }


def test_a_kill_at_any_moment_loses_no_acknowledged_change_and_damage_is_survived(
    serve, tmp_path, photos, rig, threads
):
    flags = ("--cache-dir", tmp_path / "cache", "--cache-size", "64MiB")
    server = serve(config(photos), *flags)
    calm, acknowledged = run(rig.client("train"), 2), {}
    assert run(server.client("train"), 2) == calm
    assert server.request("PUT", "/datasets/kept", json={"type": "Demo", "args": {"length": 7}}).is_success
    assert server.request("PUT", "/loaders/removed", json={"dataset": "kept"}).is_success
    assert server.request("DELETE", "/loaders/removed").is_success

    def register(name):
        with httpx.Client() as client, pytest.raises(httpx.TransportError):
            for size in itertools.count(1):
                assert client.put(
                    f"{server.url}/loaders/{name}", json={"dataset": "kept", "batch_size": size}
                ).is_success
                acknowledged[name] = size

    writers = [threads.submit(register, f"loader-{number}") for number in range(4)]
    eventually(lambda: len(acknowledged) == 4 and min(acknowledged.values()) > 5)
    server.kill()
    for writer in writers:
        writer.result()

    specs = tmp_path / ".state" / "specs" / "loaders"
    (specs / "torn.json").write_text('{"format": 1, "sp')
    (specs / "newer.json").write_text(json.dumps({"format": 2, "spec": {"dataset": "kept"}}))
    (index,) = (tmp_path / ".state" / "indexes").glob("*/*.index")
    with index.open("r+b") as file:
        file.write(b"\xff" * 64)
    os.truncate(tmp_path / "cache" / "samples.cache", 3 * MIB)
    server.start()
    loaders = {each["name"]: each["batch_size"] for each in server.get("/loaders")}
    assert loaders.keys() == {"train", *acknowledged}
    assert all(loaders[name] in (size, size + 1) for name, size in acknowledged.items())
    assert len(server.client("kept")) == 7
    assert "its format is 2" in server.log
    assert run(server.client("train"), 2) == calm


@pytest.fixture(scope="module")
def twins(tmp_path_factory, photos):
    """Two servers with one state directory and one cache on disk."""
    folder = tmp_path_factory.mktemp("twins")
    flags = ("--state-dir", folder / "state", "--cache-dir", folder / "cache", "--cache-size", "64MiB")
    servers = [Server(folder / name, config(photos), *flags, wait=False) for name in "ab"]
    with servers[0], servers[1]:
        for server in servers:
            server.wait_until_ready()
        yield servers, folder / "cache" / "samples.cache"
    for server in servers:
        assert_no_crash_in_the_log(server)


def hits_in_a_calm_run(server, calm):
    before = server.get("/status")["cache"]["hits"]
    assert run(server.client("train", max_skipped=time.monotonic_ns()), 2) == calm  # A job that is new to the server.
    return server.get("/status")["cache"]["hits"] - before


def test_two_servers_share_one_index_and_one_cache(twins, rig, threads):
    (first, second), cache = twins
    calm = run(rig.client("train"), 2)
    assert run(first.client("train"), 2) == calm
    assert hits_in_a_calm_run(second, calm) >= 100
    assert second.get("/status")["cache"]["misses"] == 0
    assert len(list(cache.parent.parent.glob("state/indexes/*/*.index"))) == 1
    replies = threads.map(lambda each: each.request("PUT", "/loaders/both", json={"dataset": "photos"}), twins[0] * 8)
    assert all(reply.is_success for reply in replies)
    assert json.loads((cache.parent.parent / "state/specs/loaders/both.json").read_text())["format"] == 1


DAMAGE = {
    "emptied": lambda file, noise: file.truncate(0),
    "cut short": lambda file, noise: file.truncate(START + 100_000),
    "its magic": lambda file, noise: os.pwrite(file.fileno(), noise[:16], 0),
    "its header": lambda file, noise: os.pwrite(file.fileno(), noise[: START - 32], 32),
    "its table": lambda file, noise: os.pwrite(file.fileno(), noise[:400], START),
    "its samples": lambda file, noise: os.pwrite(file.fileno(), noise, START + 8192),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_cache_that_is_damaged_under_running_streams_changes_no_byte_and_fills_again(twins, rig, damage):
    servers, cache = twins
    calm = run(rig.client("train"), 4)
    loaders = [server.client("train", prefetch=1) for server in servers]
    before = [run(loader) for loader in loaders]
    with cache.open("r+b") as file:
        DAMAGE[damage](file, np.random.default_rng(0).bytes(2 * MIB))
    assert all(server.get("/status") for server in servers)
    assert [first + run(loader, 3) for first, loader in zip(before, loaders, strict=True)] == [calm] * 2
    eventually(lambda: hits_in_a_calm_run(servers[0], calm[:14]) >= 100)


def test_a_full_cache_keeps_the_dataset_in_use_and_drops_an_idle_one():
    cache = CacheFile.in_memory(MIB)
    first = cache.find_section(b"first", 10)
    while cache.claim(first, 4096):
        pass
    cache.sections["made"][first] -= 60
    assert cache.find_section(b"second", 10) is None
    cache.sections["used"][first] -= 3600
    second = cache.find_section(b"second", 10)
    assert cache.claim(second, MIB // 2)
    assert b"first" not in cache.sections["key"]


def test_a_refresh_reaches_new_streams_and_no_stream_mixes_versions(rig, tmp_path):
    files = write_photos(tmp_path, 30)
    spec = {"type": "ImageFolder", "args": {"root": str(tmp_path)}}
    old = rig.request("PUT", "/datasets/changing", json=spec).json()["version"]
    options = {"transforms": [{"type": "Resize", "args": {"size": [640, 640]}}], "prefetch": 1, "transport": "shared"}
    calm = [digest(batch) for batch in rig.client("changing", **options)]
    running = iter(rig.client("changing", **options))
    batches = [digest(next(running))]
    uncached = iter(
        rig.client("changing", **{**options, "transforms": [{"type": "Resize", "args": {"size": [650] * 2}}]})
    )
    next(uncached)
    files[-1].write_bytes(files[0].read_bytes())
    assert rig.request("POST", "/datasets/changing/refresh").json()["version"] != old
    for pid in rig.worker_pids():
        os.kill(pid, 9)
    assert batches + [digest(batch) for batch in running] == calm
    with pytest.raises(DatasetChanged, match=files[-1].name):
        list(uncached)
    images = [batch["image"] for batch in rig.client("changing", **options)]
    assert np.array_equal(images[-1], images[0])


def test_a_dataset_takes_over_the_cache_from_one_that_filled_it_and_went_idle(rig):
    def misses_of_an_epoch(name, expected):
        before = rig.get("/status")["cache"]["misses"]
        with rig.client(name, max_skipped=time.monotonic_ns()) as loader:
            assert [batch[0, :8].tolist() for batch in loader] == expected[: len(loader)]
        eventually(lambda: not any(worker["busy"] for pool in rig.get("/pools") for worker in pool["workers"]))
        return rig.get("/status")["cache"]["misses"] - before

    expected = [np.random.default_rng(index).integers(0, 256, 8, np.uint8).tolist() for index in range(80)]
    assert misses_of_an_epoch("yesterdays", expected) >= 80
    assert rig.get("/status")["cache"]["used"] > 56 * MIB
    eventually(lambda: misses_of_an_epoch("todays", expected) == 0, 60)
    assert file_bytes(rig, "cache") <= 65 * MIB
