"""Each cause is made to be the bottleneck by a wide margin, and has to get the blame."""

import contextlib
import itertools
import socket
import threading
import time

import numpy as np
import pytest
from PIL import Image

from dataservice_client import DataLoaderClient
from dataservice_client.stats import Stats
from tests.batches import copy_user_code, user
from tests.servers import Server, eventually

SLOW = """
import time

def transform(sample):
    time.sleep(0.01)
    return sample

class LateStarter(list):
    def __init__(self):
        time.sleep(0.5)
        super().__init__(range(1000))
"""


@pytest.fixture(scope="module")
def clinic(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clinic")
    copy_user_code(folder)
    (folder / "slow.py").write_text(SLOW)
    (folder / "large").mkdir()
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (1200, 1200, 3), np.uint8)).save(folder / "0.jpg")
    for number in range(12):
        (folder / f"large/{number}.jpg").hardlink_to(folder / "0.jpg")
    datasets = {
        "quick": user("Numbers", length=10**6),
        "slow": user("Numbers", length=10**6, seconds=0.01),
        "slower": user("Numbers", length=10**6, seconds=0.05),
        "wide": user("Numbers", length=3 * 10**6, width=1 << 16),
        "late": {"type": "slow.LateStarter"},
        "large": {"type": "ImageFolder", "args": {"root": "large"}},
    }
    loaders = {
        "transformed": {"dataset": "quick", "transforms": ["slow.transform"]},
        "decoded": {"dataset": "large", "transforms": [{"type": "RandomCrop", "args": {"size": 8}}]},
    }
    with Server(folder, {"datasets": datasets, "loaders": loaders}, "--cache-size", 0, workers=1) as running:
        yield running


def read(loader, batches, pause=0):
    with loader:
        for _ in itertools.islice(loader, batches):
            time.sleep(pause)
    return loader.stats


@contextlib.contextmanager
def reading(*loaders):
    """Keep these loaders busy meanwhile."""
    stop = threading.Event()

    def follow(loader):
        with loader:
            any(stop.is_set() for _ in loader)

    threads = [threading.Thread(target=follow, args=[loader]) for loader in loaders]
    for thread in threads:
        thread.start()
    try:
        eventually(lambda: all(loader.stats.batches for loader in loaders))
        yield
    finally:
        stop.set()
        for thread in threads:
            thread.join()


@pytest.mark.parametrize(("name", "cause"), [("slow", "read"), ("decoded", "decode"), ("transformed", "transform")])
def test_the_slow_stage_is_blamed(clinic, name, cause):
    stats = read(clinic.client(name), 12)
    assert stats.bottleneck == cause, str(stats)
    assert stats.verdict.lower().startswith(cause[:5])


def test_a_slow_trainer_is_not_blamed_on_a_slow_start(clinic):
    stats = read(clinic.client("late"), 20, pause=0.04)
    assert stats.bottleneck == "consumer", str(stats)


def test_another_loader_is_competition_but_another_rank_is_not(clinic):
    with reading(*(clinic.client("slower", seed=seed) for seed in (1, 2))):
        crowded = read(clinic.client("slow"), 20)
    assert crowded.bottleneck == "queue", str(crowded)
    with reading(*(clinic.client("slow", rank=rank, world_size=4) for rank in (1, 2, 3))):
        ranked = read(clinic.client("slow", rank=0, world_size=4), 12)
    assert ranked.bottleneck == "read", str(ranked)


@contextlib.contextmanager
def slow_link(port):
    """Yield a URL that leads to `port`, at some 20 MB a second."""

    def forward(source, target):
        with source, target:
            with contextlib.suppress(OSError):
                while data := source.recv(1 << 16):
                    target.sendall(data)
                    time.sleep(len(data) / 20e6)
            with contextlib.suppress(OSError):
                target.shutdown(socket.SHUT_RDWR)

    def accept():
        with contextlib.suppress(OSError):
            while True:
                near, far = listener.accept()[0], socket.create_connection(("127.0.0.1", port))
                for ends in ((near, far.dup()), (far, near.dup())):
                    threading.Thread(target=forward, args=ends, daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=accept, daemon=True).start()
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        listener.shutdown(socket.SHUT_RDWR)


def test_a_slow_link_is_blamed_and_the_server_learns_of_it(clinic):
    with slow_link(clinic.port) as url, reading(loader := DataLoaderClient(url, "wide", transport="http")):
        (stream,) = eventually(lambda: [each for each in clinic.get("/streams") if each["bottleneck"] == "network"])
    assert loader.stats.bottleneck == "network", str(loader.stats)
    assert stream["verdict"] == loader.stats.verdict


def test_the_rank_that_stopped_is_the_one_that_lags(clinic):
    with clinic.client("wide", rank=0, world_size=3) as ahead, clinic.client("wide", rank=1, world_size=3) as behind:
        passes = iter(ahead), iter(behind)
        next(passes[1])
        list(itertools.islice(passes[0], 200))
        streams = {each["rank"]: each for each in clinic.get("/streams") if each["world_size"] == 3}
    assert streams[0]["lag"] == 0
    assert streams[1]["lag"] > 100
    assert streams[0]["missing_ranks"] == [2]


def test_finishing_in_the_client_is_not_cured_by_workers():
    stats = Stats(wait_seconds=10, finish_seconds=8, server={"starved": 1, "transform": 4})
    assert stats.split == {"read": 0, "decode": 0, "transform": 9, "queue": 0, "network": 1, "consumer": 0}
    assert "in the client" in stats.verdict


def test_reports_forget_a_cold_start():
    stats = Stats(wait_seconds=100, server={"starved": 100, "decode": 100})
    assert stats.report()["decode"] == 100
    for _ in range(5):
        stats.consumer_seconds += 2
        report = stats.report()
    assert (report["decode"], report["consumer"], stats.bottleneck) == (0, 10, "decode")
