import contextlib
import gc
import os
import socket
from pathlib import Path

import numpy as np
import pytest

from dataservice import DataLoader
from dataservice.embedded import node_cache
from tests.processes import started, write_script
from tests.servers import eventually

HOLDER = """
    import os, time
    import dataservice

    class Fixed:
        deterministic, version = True, 1

        def __len__(self):
            return 8

        def __getitem__(self, index):
            return os.getpid()

    loader = dataservice.DataLoader(Fixed(), 8)
    print(*{int(pid) for batch in loader for pid in batch}, flush=True)
    if not os.fork():
        time.sleep(100)
    input()
"""


class Fixed:
    deterministic, version, value = True, 1, 1

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return np.full(100, self.value)


@pytest.fixture(autouse=True)
def own_state(tmp_path, monkeypatch):
    monkeypatch.setenv("DATASERVICE_STATE_DIR", str(tmp_path / "state"))


def hits(loader):
    before = loader.stats.server.get("hits", 0)
    list(loader)
    return loader.stats.server.get("hits", 0) - before


def cache_files():
    found = set()
    for fd in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            if "dataservice-cache" in str(fd.readlink()):
                found.add(fd.stat().st_ino)
    return found


def test_processes_share_one_cache_until_the_last_is_killed(tmp_path):
    script = write_script(tmp_path, HOLDER)
    with contextlib.ExitStack() as stack:

        def join():
            process = stack.enter_context(started(script))
            return process, int(process.stdout.readline())

        (first, maker), (second, seen) = join(), join()
        assert seen == maker == first.pid
        first.kill(), first.wait()
        third, seen = join()
        assert seen == maker
        for process in (second, third):
            process.kill(), process.wait()
        fourth, seen = join()  # The forks of all three are still there.
        assert seen == fourth.pid


def test_the_cache_outlives_each_epochs_workers_and_follows_the_dataset():
    dataset = Fixed()
    loader = DataLoader(dataset, 4, num_workers=2)
    assert [hits(loader), hits(loader), hits(DataLoader(Fixed(), 4))] == [0, 8, 8]
    dataset.value = 2
    assert {int(batch.min()) for batch in loader} == {2}


def test_the_memory_goes_with_the_last_loader():
    gc.collect()
    before = cache_files()
    one, other = DataLoader(Fixed(), 4), DataLoader(Fixed(), 2, num_workers=1)
    list(one), list(other)
    (file,) = cache_files() - before
    one.close()
    assert file in cache_files()
    del other
    eventually(lambda: file not in cache_files())


def test_the_cache_may_be_off_or_on_disk(tmp_path):
    loader = DataLoader(Fixed(), 4, cache_size=0)
    assert [hits(loader), hits(loader)] == [0, 0]
    for expected in (0, 8):
        with DataLoader(Fixed(), 4, cache_size="4MiB", cache_dir=tmp_path / "cache") as loader:
            assert hits(loader) == expected


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")
def test_another_user_is_neither_given_the_cache_nor_trusted(caplog):
    def as_another_user(action, *arguments):
        if not (pid := os.fork()):
            try:
                os.setuid(12345)
                action(*arguments)
            finally:
                os._exit(0)
        os.waitpid(pid, 0)

    name = f"test-{os.getpid()}"
    ours = node_cache._shared(name, 1 << 20)
    with socket.socket(socket.AF_UNIX) as stranger:
        as_another_user(stranger.connect, f"\0dataservice-cache-{name}")
        assert socket.recv_fds(stranger, 1, 2)[:2] == (b"", [])
    del ours

    with socket.socket(socket.AF_UNIX) as stranger:
        stranger.bind(f"\0dataservice-cache-{name}-taken")
        as_another_user(stranger.listen)
        assert node_cache._shared(f"{name}-taken", 1 << 20).file.capacity == 1 << 20
    assert "another user" in caplog.text
