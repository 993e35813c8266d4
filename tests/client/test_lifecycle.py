import gc
import io
import json
import pickle
import signal
import subprocess
import threading

import pytest
from tqdm import tqdm

from dataservice_client import DataServiceError
from tests.processes import run, started, write_script
from tests.servers import Server, eventually

TRANSPORTS = pytest.mark.parametrize("transport", ["http", "websocket", "shared"])
DATASETS = """
    import time

    class Numbers:
        def __init__(self, length, seconds=0):
            self.length, self.seconds = length, seconds

        def __len__(self):
            return self.length

        def __getitem__(self, index):
            time.sleep(self.seconds * bool(index))
            return index
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lifecycle")
    write_script(folder, DATASETS, "counting.py")
    sizes = {"long": {"length": 10**9}, "short": {"length": 300}, "slow": {"length": 3, "seconds": 0.3}}
    datasets = {name: {"type": "counting.Numbers", "args": args} for name, args in sizes.items()}
    with Server(folder, {"datasets": datasets}) as running:
        yield running


def receivers():
    return {thread for thread in threading.enumerate() if thread.name == "dataservice-receiver"}


@pytest.fixture
def is_quiet(server):
    """Says whether no stream is left, here or in the server. The collector is off, so nothing may depend on it."""
    before = receivers()
    gc.disable()
    yield lambda: not server.get("/streams") and receivers() <= before
    gc.enable()


@TRANSPORTS
def test_break_ends_the_stream(server, is_quiet, transport):
    loader = server.client("long", transport=transport)
    for _ in loader:
        assert not is_quiet()
        break
    eventually(is_quiet)


@TRANSPORTS
def test_dropping_a_loader_ends_the_stream_that_ran_on_into_the_next_epoch(server, is_quiet, transport):
    loader = server.client("short", batch_size=100, transport=transport)
    assert len(list(loader)) == 3
    del loader
    eventually(is_quiet)


def test_a_loader_in_a_cycle_is_collected(server, is_quiet):
    cycle = [iter(server.client("long"))]
    cycle.append(cycle)
    next(cycle[0])
    del cycle
    gc.collect()
    eventually(is_quiet)


@TRANSPORTS
def test_closing_from_another_thread_wakes_the_trainer(server, is_quiet, transport):
    loader = server.client("slow", transport=transport)
    batches = iter(loader)
    next(batches)
    threading.Thread(target=loader.close).start()
    with pytest.raises(DataServiceError, match="closed"):
        list(batches)
    eventually(is_quiet)


@TRANSPORTS
def test_ctrl_c_stops_a_trainer_that_is_waiting(server, is_quiet, transport):
    script = f"""
from dataservice_client import DataLoaderClient
loader = DataLoaderClient({server.url!r}, "slow", transport={transport!r})
while True:
    for batch in loader:
        print(flush=True)
"""
    with started("-c", script, stderr=subprocess.PIPE) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGINT)
        assert process.wait(20) == -signal.SIGINT
        assert process.stderr.read().endswith("KeyboardInterrupt\n")
    eventually(is_quiet)


@TRANSPORTS
def test_a_fork_neither_disturbs_nor_keeps_its_parents_stream(server, is_quiet, transport):
    script = f"""
import json, os, sys
from dataservice_client import DataLoaderClient, DataServiceError
loader = DataLoaderClient({server.url!r}, "short", transport={transport!r}, prefetch=1)
batches = iter(loader)
seen = [next(batches).item()]
if not os.fork():
    try:
        next(batches)
    except DataServiceError:
        sys.exit(7 * (len(list(loader)) == 300))
status = os.waitstatus_to_exitcode(os.wait()[1])
if not os.fork():
    sys.stdin.read()
    os._exit(0)
seen += [batch.item() for batch in batches]
loader.close()
print(json.dumps([status, seen, loader.stats.reconnects]), flush=True)
sys.stdin.read()
"""
    with started("-c", script) as process:
        assert json.loads(process.stdout.readline()) == [7, list(range(300)), 0]
        eventually(is_quiet)


def test_no_thread_is_left_converting_batches_when_the_interpreter_ends(server):
    code = f"""
import atexit, threading, time, torch
torch.from_numpy = lambda array, convert=torch.from_numpy: time.sleep(0.5) or convert(array)
atexit.register(lambda: print(*(thread.name for thread in threading.enumerate())))  # It runs last.
from dataservice_client import DataLoaderClient
batches = iter(DataLoaderClient({server.url!r}, "long", framework="torch"))
next(batches)
"""
    assert "dataservice-receiver" not in run("-c", code)


def test_a_pickled_loader_keeps_its_position(server):
    with server.client("short", batch_size=50, shuffle=True) as loader:
        list(loader)
        with pickle.loads(pickle.dumps(loader)) as clone:
            assert [batch.tolist() for batch in clone] == [batch.tolist() for batch in loader]


def test_stats_say_how_long_the_trainer_waited(server):
    with server.client("slow", batch_size=3) as loader:
        list(loader)
    assert (loader.stats.batches, loader.stats.samples) == (1, 3)
    assert loader.stats.wait_seconds >= 0.6


def test_tqdm_knows_the_total(server):
    shown = io.StringIO()
    with server.client("short", batch_size=100) as loader:
        assert len(list(tqdm(loader, file=shown))) == 3
    assert "3/3" in shown.getvalue()


def test_importing_the_client_imports_nothing_heavy():
    script = "import sys, dataservice_client.trainer; print(*{name.partition('.')[0] for name in sys.modules})"
    heavy = {"dataservice", "torch", "transformers", "httpx", "websockets", "pydantic", "asyncio"}
    assert not heavy & set(run("-c", script).split())
