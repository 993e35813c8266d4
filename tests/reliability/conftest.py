import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.batches import AUGMENT, user
from tests.reliability.rigs import MIB, assert_no_crash_in_the_log, hazard, with_code
from tests.servers import Server, eventually

collect_ignore_glob = [] if sys.platform == "linux" else ["*"]


class Trap:
    """The test's side of `hazards.Trap`."""

    def __init__(self, folder):
        self.folder = folder
        for name in ("armed", "caught"):
            (folder / name).mkdir()

    def arm(self, server, count=1):
        eventually(lambda: not server.get("/streams"))
        eventually(lambda: not any(worker["busy"] for pool in server.get("/pools") for worker in pool["workers"]))
        for number in range(count):
            (self.folder / "armed" / str(number)).touch()

    def caught(self):
        """Wait until the workers stand in the middle of their batches."""
        eventually(lambda: not os.listdir(self.folder / "armed"))
        return [int(name) for name in os.listdir(self.folder / "caught")]

    def release(self):
        for name in ("armed", "caught"):
            for path in (self.folder / name).iterdir():
                path.unlink(missing_ok=True)


@pytest.fixture(scope="session")
def _trap(tmp_path_factory):
    return Trap(tmp_path_factory.mktemp("trap"))


@pytest.fixture
def trap(_trap):
    yield _trap
    _trap.release()


@pytest.fixture
def threads():
    """Runs things beside the test, and does not wait for them if it fails."""
    pool = ThreadPoolExecutor(16)
    yield pool
    pool.shutdown(wait=False, cancel_futures=True)


@pytest.fixture(scope="session")
def rig(tmp_path_factory, photos, _trap):
    """A shared server whose workers may be killed. It has 64 MiB for batches, and the pool `hasty` a short deadline."""
    folder = with_code(tmp_path_factory.mktemp("rig"))
    datasets = {
        "photos": {"type": "ImageFolder", "args": {"root": photos}},
        "rows": hazard("Rows", length=21),
        "megabytes": hazard("Rows", length=400, size=MIB),
        "under-a-piece": hazard("Rows", length=800, size=900_000),
        "trap": hazard("Trap", length=40, at=[22], folder=_trap.folder),
        "dead-mount": hazard("Trap", length=40, at=list(range(40)), folder=_trap.folder),
        "tearing": hazard("Cached", length=12, size=10_000, tears=folder / "torn"),
        "whole": hazard("Cached", length=12, size=10_000),
        "yesterdays": hazard("Cached", length=80, size=MIB),
        "todays": hazard("Cached", length=12, size=MIB),
        "noted": user("Numbers", length=10**8, notes=folder),
        "slow": user("Numbers", length=10**6, seconds=0.002),
        "counting": user("Counting", length=50),
        **{how: user("Faulty", length=12, bad=[7], how=how) for how in ("segfault", "exit", "hang", "raise")},
    }
    config = {
        "datasets": datasets,
        "loaders": {"train": {"dataset": "photos", "batch_size": 8, "shuffle": True, "transforms": AUGMENT}},
        "pools": {"hasty": {"workers": 1, "deadline": 0.4}},
    }
    roots = ["--data-root", tmp_path_factory.getbasetemp()]
    with Server(folder, config, "--memory", "128MiB", "--cache-size", "64MiB", *roots) as running:
        yield running
    assert_no_crash_in_the_log(running)


@pytest.fixture
def serve_code(serve, tmp_path):
    with_code(tmp_path)
    return serve
