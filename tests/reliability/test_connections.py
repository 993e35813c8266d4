import contextlib
import itertools
import json
import os
import signal
import socket
import subprocess
import sys
import time

import httpx
import pytest

from dataservice_client import DatasetChanged, SampleError, Timeout, Unavailable
from tests.batches import digest, run, write_photos
from tests.reliability import chaos
from tests.reliability.proxy import Proxy
from tests.reliability.rigs import MIB, TRANSPORTS, assert_no_crash_in_the_log, family, hazard, is_gone
from tests.servers import eventually

every_transport = pytest.mark.parametrize("transport", TRANSPORTS)


@every_transport
def test_a_cut_at_any_byte_changes_nothing(rig, transport, threads):
    options = {"batch_size": 4, "shuffle": True, "rank": 1, "world_size": 2, "transport": transport}
    with Proxy(rig) as proxy:
        calm = run(proxy.client("rows", **options), 2)

    def cut_at(offset):
        with Proxy(rig) as proxy, proxy.client("rows", **options) as loader:
            proxy.fail_after(offset, "reset" if offset % 2 else "cut")
            assert run(loader, 2) == calm, offset
            return proxy.faults

    # The first 700 bytes hold the handshakes and the opening frame; the rest, batches and an epoch's end.
    offsets = [*range(0, 700, 23), *range(700, 1400 if transport == "shared" else 4000, 61)]
    assert sum(threads.map(cut_at, offsets)) == len(offsets)


@every_transport
def test_a_peer_that_goes_silent_is_left_for_a_new_connection(rig, transport, threads):
    calm = run(rig.client("train"))

    def silence_at(offset):
        with Proxy(rig) as proxy, proxy.client("train", transport=transport, timeout=4) as loader:
            proxy.fail_after(offset, "silence")
            return run(loader), proxy.faults

    assert list(threads.map(silence_at, [0, 100, 300, 900 if transport == "shared" else 100_000])) == [(calm, 1)] * 4


def test_an_error_reaches_a_client_that_was_not_reading_when_it_happened(rig):
    loader = rig.client("raise", batch_size=2, prefetch=1, transport="http")
    batches = iter(loader)
    next(batches)
    eventually(lambda: not rig.get("/streams"))
    with pytest.raises(SampleError, match="sample 7"):
        list(batches)
    assert loader.info.step == 2


def test_a_slow_link_gets_a_batch_larger_than_the_budget_although_another_stream_wants_the_memory(rig, threads):
    with rig.client("megabytes", batch_size=70) as loader:
        next(iter(loader))  # The server now knows the size, so makes one at a time.
    with Proxy(rig, rate=28 * MIB) as proxy, proxy.client("megabytes", batch_size=70, transport="http") as loader:
        slow = threads.submit(next, iter(loader))
        eventually(lambda: proxy.relayed > MIB)
        assert len(list(rig.client("rows"))) == 21
        assert slow.result()[:, -1].tolist() == list(range(70))
        assert loader.stats.reconnects == 0


TRAINER = """
import json, os, signal, sys
from dataservice_client import DataLoaderClient
loader = DataLoaderClient(sys.argv[1], "megabytes", transport=sys.argv[2], seed=os.getpid(), timeout=3)
seen = []
for batch in loader:
    seen += [int(row[0]) for row in batch if row.min() == row.max()]
    if loader.info.step == 3:
        os.kill(os.getpid(), signal.SIGSTOP)
print(json.dumps([seen, loader.stats.reconnects]))
"""


@pytest.mark.parametrize("pressure", [False, True])
def test_trainers_that_are_suspended_for_longer_than_their_timeout_just_continue(rig, pressure):
    trainers = []
    try:
        for transport in TRANSPORTS:
            command = [sys.executable, "-c", TRAINER, rig.url, transport]
            trainers.append(subprocess.Popen(command, stdout=subprocess.PIPE))
            assert os.WIFSTOPPED(os.waitpid(trainers[-1].pid, os.WUNTRACED)[1])
        stopped = time.monotonic()
        if pressure:  # This batch needs all of the memory, so the server takes theirs back.
            with rig.client("megabytes", batch_size=80) as greedy:
                assert len(list(itertools.islice(greedy, 2))) == 2
        time.sleep(max(0, stopped + 3.1 - time.monotonic()))
        assert len(rig.get("/streams")) == (0 if pressure else 3)
        for trainer in trainers:
            trainer.send_signal(signal.SIGCONT)
        for trainer in trainers:
            seen, reconnects = json.loads(trainer.communicate()[0])
            assert seen == [index % 251 for index in range(400)]
            assert reconnects or not pressure
    finally:
        for trainer in trainers:
            trainer.kill()
            trainer.wait()


def test_time_that_a_waiting_trainer_spends_suspended_is_no_timeout(rig, trap):
    trap.arm(rig)
    script = "import sys, dataservice_client as c\n"
    script += "print(len(list(c.DataLoaderClient(sys.argv[1], 'trap', timeout=2, seed=2))))"
    with subprocess.Popen([sys.executable, "-c", script, rig.url], stdout=subprocess.PIPE) as trainer:
        try:
            trap.caught()
            trainer.send_signal(signal.SIGSTOP)
            time.sleep(2.1)
        finally:
            trainer.send_signal(signal.SIGCONT)
        trap.release()
        assert trainer.communicate()[0] == b"40\n"


def test_streams_whose_clients_vanish_leave_nothing_behind(rig):
    eventually(lambda: not rig.get("/streams"))
    for transport in TRANSPORTS:
        with subprocess.Popen([sys.executable, "-c", TRAINER, rig.url, transport]) as trainer:
            os.waitpid(trainer.pid, os.WUNTRACED)
            trainer.kill()
    eventually(lambda: not rig.get("/streams"))
    with rig.client("megabytes", batch_size=80) as whole_budget:  # It is made only if no slot is still counted.
        assert len(next(iter(whole_budget))) == 80


def test_a_restart_continues_unchanged_streams_and_names_what_changed_in_the_others(serve_code, tmp_path, monkeypatch):
    files = write_photos(tmp_path / "photos", 30)
    large = [{"type": "Resize", "args": {"size": [512, 512]}}]

    def config(amount):
        datasets = {
            "rows": hazard("Rows", length=60, size=MIB),
            "photos": {"type": "ImageFolder", "args": {"root": "photos"}},
        }
        loaders = {
            "edited": {"dataset": "rows", "transforms": [hazard("add", amount=amount)]},
            "preset": {"dataset": "rows", "transforms": ["Add"]},
            "pictures": {"dataset": "photos", "transforms": large},
        }
        return {"datasets": datasets, "loaders": loaders, "components": {"Add": hazard("add", amount=amount)}}

    server = serve_code(config(1))
    calm = [digest(batch) for batch in server.client("rows")]
    steady = [iter(server.client("rows", transport=transport, prefetch=1)) for transport in TRANSPORTS]
    changed = {name: iter(server.client(name, prefetch=1)) for name in ("edited", "preset", "pictures")}
    firsts = [digest(next(each)) for each in (*steady, *changed.values())]
    monkeypatch.setattr("dataservice_client.loader.FIRST_CONTACT", 0.1)
    between_epochs = server.client("rows", timeout=None)
    assert len(between_epochs) == 60
    processes = family(server)
    server.process.terminate()
    assert server.process.wait(10) == 0  # None of those six streams is being read.
    assert all(map(is_gone, processes))
    assert_no_crash_in_the_log(server)
    (tmp_path / "config.yaml").write_text(json.dumps(config(2)))
    files[-1].write_bytes(files[0].read_bytes())
    server.start(wait=False)
    assert [digest(batch) for batch in between_epochs] == calm
    for first, batches in zip(firsts, steady, strict=False):
        assert [first, *map(digest, batches)] == calm
    for name, cause in (("edited", "redefined"), ("pictures", "changed"), ("preset", "redefined")):
        with pytest.raises(DatasetChanged, match=cause):
            list(changed[name])


def test_waiting_ends_with_a_clear_error_unless_indexing_advances(serve_code, tmp_path, threads):
    gate = tmp_path / "gate"
    gate.touch()
    datasets = {name: hazard("SlowToOpen", length=3, gate=gate, reports=name == "busy") for name in ("busy", "hung")}
    with socket.create_server(("127.0.0.1", 0)) as reserved:
        port = reserved.getsockname()[1]
    server = serve_code({"datasets": datasets}, port=port, wait=False)
    try:
        eventually(lambda: answers(server) and server.get("/datasets/busy")["progress"], 60)
        patient = threads.submit(list, server.client("busy", timeout=1.5))
        with pytest.raises(Timeout, match="still at 'opening'"):
            list(server.client("hung", timeout=2))
        assert server.request("GET", "/readyz").status_code == 503
    finally:
        gate.unlink()
    assert len(patient.result()) == 3
    loader = server.client("busy", timeout=1)
    assert len(loader) == 3
    server.process.send_signal(signal.SIGSTOP)
    with pytest.raises(Unavailable, match="within 1 s"):
        list(loader)


def answers(server):
    with contextlib.suppress(httpx.TransportError):
        return server.request("GET", "/healthz").is_success


def test_four_ranks_get_the_calm_runs_bytes_through_a_storm_of_faults(serve, photos):
    server, faults = serve(chaos.config(photos)), {"worker kill": 8, "cut": 8, "server kill": 1}
    for seed, transport in enumerate(TRANSPORTS):
        outcome = chaos.storm(server, transport, faults, seed)
        assert (outcome.digests, outcome.faults) == (outcome.calm, faults), transport
