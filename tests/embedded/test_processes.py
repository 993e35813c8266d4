import gc
import json
import os
import signal
import subprocess

import numpy as np
import psutil
import pytest

from dataservice import DataLoader
from tests.processes import run, session_of, started, write_script
from tests.servers import eventually

UNGUARDED = """
    import os, sys, time
    import dataservice

    class Slow:
        def __len__(self):
            return 1000

        def __getitem__(self, index):
            time.sleep(0 if index < 4 else 60)
            return index

    train = dataservice.DataLoader(Slow(), 2, num_workers=2)
    valid = dataservice.DataLoader(range(4), 2, num_workers=1, persistent_workers=True)
    list(valid)
    batches = iter(train)
    print(type(next(batches)).__name__, flush=True)
    exec(input())
"""


@pytest.mark.parametrize(
    ("last_words", "sent", "status"),
    [
        ("pass", None, 0),
        ("1 / 0", None, 1),
        ("os._exit(3)", None, 3),
        ("print(flush=True); list(batches)", signal.SIGINT, -signal.SIGINT),
        ("print(flush=True); list(batches)", signal.SIGKILL, -signal.SIGKILL),
    ],
)
def test_a_script_leaves_no_process_or_file_however_it_ends(tmp_path, last_words, sent, status):
    script, empty = write_script(tmp_path, UNGUARDED), tmp_path / "empty"
    empty.mkdir()
    places = dict.fromkeys(("TMPDIR", "DATASERVICE_STATE_DIR"), empty)
    with started(script, env=places, cwd=empty, stderr=subprocess.PIPE) as process:
        assert process.stdout.readline() == "ndarray\n"
        assert len(session_of(process)) == 6
        print(last_words, file=process.stdin, flush=True)
        if sent:
            process.stdout.readline()
            (os.killpg if sent == signal.SIGINT else os.kill)(process.pid, sent)
        assert process.wait(30) == status
        eventually(lambda: not session_of(process))
        assert process.stderr.read().count("Traceback") == (status in (1, -signal.SIGINT))
    assert not list(empty.iterdir())


@pytest.fixture
def children():
    gc.collect()
    before = set(psutil.Process().children(recursive=True))
    return lambda: set(psutil.Process().children(recursive=True)) - before


@pytest.mark.parametrize("persistent", [False, True])
def test_closing_or_dropping_a_loader_ends_its_processes(children, persistent):
    loader = DataLoader(range(10**6), 2, num_workers=2, persistent_workers=persistent)
    batches = iter(loader)
    next(batches)
    assert len(children()) == 3
    loader.close()
    assert not children()
    next(iter(loader))
    del loader, batches
    eventually(lambda: not children())


def test_workers_end_with_their_epoch_or_a_break_and_leak_no_descriptors(children):
    loader = DataLoader(range(1000), 2, num_workers=2)
    list(loader)
    eventually(lambda: not children())
    descriptors = psutil.Process().num_fds()
    for _ in range(3):
        list(loader)
        for _ in loader:
            break
    eventually(lambda: not children() and psutil.Process().num_fds() <= descriptors)


@pytest.mark.parametrize("victim", ["server", "worker"])
def test_a_killed_process_changes_nothing(children, victim):
    def widen(samples):
        return np.repeat(samples, 1 << 14)

    seen = []
    for batch in DataLoader(range(200), num_workers=2, collate_fn=widen, prefetch=1):
        seen.append(int(batch[0]))
        if len(seen) in (5, 100):
            next(one for one in children() if (one.ppid() == os.getpid()) == (victim == "server")).kill()
    assert seen == list(range(200))


def test_forks_and_spawned_processes_start_servers_of_their_own(tmp_path):
    script = """
        import json, multiprocessing, os, sys
        import dataservice

        class Where:
            started_anew = True

            def __len__(self):
                return 4

            def __getitem__(self, index):
                return index + 10 * self.started_anew

        def show(loader, rank):
            os.environ.update(RANK=str(rank), WORLD_SIZE="2")
            print([batch.tolist() for batch in loader], flush=True)

        if __name__ == "__main__":
            Where.started_anew = False
            loader = dataservice.DataLoader(Where(), 2, num_workers=1, persistent_workers=True)
            print([batch.tolist() for batch in loader], flush=True)
            for rank, method in enumerate(["fork", "spawn"]):
                process = multiprocessing.get_context(method).Process(target=show, args=(loader, rank))
                process.start()
                process.join()
            print([batch.tolist() for batch in loader], flush=True)
            spawning = dataservice.DataLoader(Where(), 4, num_workers=1, multiprocessing_context="spawn")
            print([batch.tolist() for batch in spawning])
    """
    alone = [[0, 1], [2, 3]]
    printed = list(map(json.loads, run(write_script(tmp_path, script)).splitlines()))
    assert printed == [alone, [[0, 1]], [[12, 13]], alone, [[10, 11, 12, 13]]]
