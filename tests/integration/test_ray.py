"""A real Ray cluster of two nodes on loopback."""

import contextlib
import os
import re
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import httpx
import psutil
import pytest

from dataservice_client import DataLoaderClient
from tests.servers import Server, eventually

pytest.importorskip("ray")
pytestmark = pytest.mark.timeout(600)

TOKEN = "secret"
CODE = """
import random, time

class Draws:
    def __len__(self):
        return 400

    def __getitem__(self, index):
        time.sleep(0.002)
        return index, random.random()
"""
NODES = """
import signal
from ray.cluster_utils import Cluster

cluster = Cluster()
cluster.add_node(node_ip_address="127.0.0.1", num_cpus=2, include_dashboard=False)
second = cluster.add_node(node_ip_address="127.0.0.2", num_cpus=2)
pids = [each.process.pid for group in second.all_processes.values() for each in group]
print("cluster", cluster.address, *pids, "is up")
signal.pause()
"""


def kill_tree(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        root = psutil.Process(pid)
        for each in [root, *root.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                each.kill()


class Cluster:
    def __init__(self, home):
        self.home, self._started = Path(home), []
        # Without these, Ray asks cloud metadata services about this machine, and routes to a public address.
        (self.home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        self._nobody = socket.socket()  # Bound, and never listening.
        self._nobody.bind(("127.0.0.1", 0))
        self.env = {
            **os.environ,
            "HOME": home,
            "RAY_USAGE_STATS_ENABLED": "0",
            # With statistics off, a head still reports once that they are off.
            "RAY_USAGE_STATS_REPORT_URL": f"http://127.0.0.1:{self._nobody.getsockname()[1]}",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_TMPDIR": home,
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(16),
        }

    def start(self, *arguments, until, **variables):
        log = self.home / f"{len(self._started)}.log"
        with log.open("w") as output:
            env = {**self.env, "PYTHONUNBUFFERED": "1", **variables}
            process = subprocess.Popen([sys.executable, *arguments], stdout=output, stderr=output, env=env)
        self._started.append(process)
        process.log = log.read_text
        eventually(lambda: until in process.log() or process.poll() is not None, 150)
        assert until in process.log(), process.log()
        return process

    def start_nodes(self):
        self.address, *pids = re.search("cluster (.*) is up", self.start("-c", NODES, until="is up").log())[1].split()
        self._second_node = [*map(int, pids)]

    def kill_second_node(self):
        for pid in self._second_node:
            kill_tree(pid)

    def serve(self, config, *flags, until="dataservice is ready"):
        flags += "--ray", self.address, "--port", "0", "--workers", "1"
        return self.start("-m", "dataservice", "serve", str(config), *flags, until=until, DATASERVICE_TOKEN=TOKEN)

    def scale(self, replicas):
        self.start("-m", "dataservice", "scale", str(replicas), "--ray", self.address, until="asked for").wait()

    def close(self):
        for process in reversed(self._started):
            if process.poll() is None:
                kill_tree(process.pid)
                process.wait()
        self._nobody.close()


@pytest.fixture(scope="module")
def cluster():
    with tempfile.TemporaryDirectory() as home, contextlib.closing(Cluster(home)) as started:  # Short, for sockets.
        started.start_nodes()
        yield started


def urls_of(driver):
    return dict(re.findall(r"replica (\d+) serves (\S+)", driver.log()))


def get(url, path):
    with contextlib.suppress(httpx.TransportError):
        return httpx.get(url + path, headers={"Authorization": f"Bearer {TOKEN}"}).json()
    return None


def in_use(url):
    return any(stream["samples"] for stream in get(url, "/streams") or [])


def test_a_job_keeps_its_bytes_while_replicas_are_added_killed_with_their_node_and_removed(cluster, tmp_path):
    project = tmp_path / "project"
    project.mkdir()
    (project / "mine.py").write_text(CODE)
    (project / "config.yaml").write_text("datasets: {draws: {type: mine.Draws}}")
    options = {"batch_size": 8, "shuffle": True, "prefetch": 1, "token": TOKEN}
    with Server(tmp_path, project / "config.yaml", workers=1) as single, single.client("draws", **options) as loader:
        expected = [[part.tobytes() for part in batch] for batch in loader]

    driver = cluster.serve(project / "config.yaml", "--replicas", "2")
    shutil.rmtree(project)  # From here on, only the shipped code exists.
    by_node = {httpx.URL(url).host: url for url in urls_of(driver).values()}
    assert by_node.keys() == {"127.0.0.1", "127.0.0.2"}

    with DataLoaderClient(by_node["127.0.0.2"], "draws", **options) as loader:

        def epoch(midway):
            loader.set_epoch(0)
            seen = []
            for batch in loader:
                seen.append([part.tobytes() for part in batch])
                if len(seen) == 20:
                    result = midway()
            assert seen == expected
            return result

        assert epoch(lambda: all(map(in_use, by_node.values())))

        cluster.scale(3)
        eventually(lambda: epoch(lambda: "2" in urls_of(driver) and in_use(urls_of(driver)["2"])), 120)
        third = urls_of(driver)["2"]
        cluster.scale(2)
        eventually(lambda: epoch(lambda: get(third, "/status") is None), 60)

        epoch(cluster.kill_second_node)
        assert loader.stats.reconnects
        eventually(lambda: all("127.0.0.1" in urls_of(driver)[number] for number in "01"), 150)
        eventually(lambda: epoch(lambda: all(in_use(urls_of(driver)[number]) for number in "01")), 60)

        # A server that dies by itself, under a living actor.
        before = urls_of(driver)["0"]
        psutil.Process(get(before, "/pools")[0]["workers"][0]["pid"]).parent().kill()
        eventually(lambda: epoch(lambda: urls_of(driver)["0"] != before and in_use(urls_of(driver)["0"])), 120)

    assert httpx.get(urls_of(driver)["0"] + "/datasets").status_code == 401
    assert TOKEN not in driver.log()
    driver.terminate()
    assert driver.wait(60) == 0
    eventually(lambda: not any(get(url, "/status") for url in urls_of(driver).values()), 60)


def test_a_config_that_no_replica_can_serve_ends_the_command_with_the_cause(cluster, tmp_path):
    (tmp_path / "config.yaml").write_text("datasets: {pets: {type: ImageFolder, args: {root: ./missing}}}")
    driver = cluster.serve(tmp_path / "config.yaml", "--replica-name", "other", until="did not start")
    assert driver.wait(60) == 2
    assert str(tmp_path / "missing") in driver.log().splitlines()[-1]
