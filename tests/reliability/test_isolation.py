import contextlib
import itertools
import json
import logging
import os
import socket
from pathlib import Path

import numpy as np
import pytest
from websockets.sync.client import connect

from dataservice.engine import budget
from dataservice.engine.slots import Slots
from dataservice_client import SampleError, Unavailable
from tests.batches import in_rank_order, order, run
from tests.reliability.rigs import (
    MIB,
    TRANSPORTS,
    Confined,
    assert_no_crash_in_the_log,
    can_mount,
    file_bytes,
    hazard,
    status_bytes,
    with_code,
)
from tests.servers import eventually


@pytest.mark.parametrize(
    ("membership", "files", "memory", "cpus"),
    [
        (
            "0::/pod/job",
            {"pod/memory.max": "1048576", "pod/job/memory.max": "max", "pod/job/cpu.max": "50000 100000"},
            MIB,
            1,
        ),
        ("0::/elsewhere", {"memory.high": "2097152", "cpu.max": "100000 100000"}, 2 * MIB, 1),
        (
            "4:memory:/job\n2:cpu,cpuacct:/job",
            {
                "memory/job/memory.limit_in_bytes": "3145728",
                "cpu,cpuacct/job/cpu.cfs_quota_us": "100000",
                "cpu,cpuacct/job/cpu.cfs_period_us": "100000",
            },
            3 * MIB,
            1,
        ),
    ],
)
def test_limits_are_read_from_either_kind_of_cgroup_and_its_parents(tmp_path, membership, files, memory, cpus):
    for name, text in {**files, "membership": membership}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert budget.machine_memory(tmp_path, tmp_path / "membership") == memory
    assert budget.usable_cpus(tmp_path, tmp_path / "membership") == cpus


def test_the_guesses_of_one_new_loader_after_another_leave_one_slot_idle():
    slots = Slots(1024 * MIB)
    for _ in range(20):
        slots.filled(slot := slots.take(64 * MIB), MIB, guessed=True)
        slots.release(slot)
    assert (slots.leased, slots.idle) == (0, MIB)


@pytest.fixture(scope="module")
def container(tmp_path_factory, photos):
    """A server that is told of a cgroup with 1 GiB and one CPU, has 1 MiB of /dev/shm, and tiny disks."""
    if not can_mount() or "0::" not in Path("/proc/self/cgroup").read_text():
        pytest.skip("needs a private mount namespace and cgroup v2")
    folder = with_code(tmp_path_factory.mktemp("container"))
    for name in ("cgroup", "cache", "state"):
        (folder / name).mkdir()
    (folder / "cgroup" / "memory.max").write_text(str(1 << 30))
    (folder / "cgroup" / "cpu.max").write_text("100000 100000")
    first = [["mount", "--bind", folder / "cgroup", "/sys/fs/cgroup"]]
    first += [
        ["mount", "-t", "tmpfs", "-o", "size=1m", "none", at] for at in ("/dev/shm", folder / "cache", folder / "state")
    ]
    datasets = {
        "photos": {"type": "ImageFolder", "args": {"root": photos}},
        "megabytes": hazard("Rows", length=154, size=10**6),
        "leaky": hazard("Leaky", length=100, leak=10 * MIB),
        "runaway": hazard("Runaway", length=8),
    }
    flags = [
        "--cache-dir",
        folder / "cache",
        "--cache-size",
        "1GiB",
        "--state-dir",
        folder / "state",
        "--data-root",
        photos,
    ]
    with Confined(folder, {"datasets": datasets}, *flags, first=first, mounts=True, workers=None) as server:
        yield server
    assert_no_crash_in_the_log(server)


def test_the_budget_and_the_workers_follow_the_cgroup(container):
    assert container.get("/status")["batch_memory"]["capacity"] == 128 * MIB
    assert len(container.worker_pids()) == 1


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_batch_of_154_mb_needs_no_room_in_dev_shm(container, transport):
    with container.client("megabytes", batch_size=154, transport=transport) as loader:
        batch = next(iter(loader))
    assert (batch.min(1).tolist(), batch.max(1).tolist()) == (list(range(154)),) * 2
    assert not list(container.inside("/dev/shm").iterdir())


def test_a_full_cache_disk_changes_no_byte(container, rig):
    restarts = container.get("/pools")[0]["restarts"]
    assert run(container.client("photos", batch_size=None), 3) == run(rig.client("photos", batch_size=None), 3)
    assert os.statvfs(container.inside(container.folder / "cache")).f_bavail == 0
    assert container.get("/status")["cache"]["hits"] > 0
    assert container.get("/pools")[0]["restarts"] == restarts


def test_a_full_state_disk_refuses_registrations_and_serves_on(container, photos):
    filler = container.inside(container.folder / "state" / "filler")
    with pytest.raises(OSError, match="No space"):
        filler.write_bytes(bytes(2 * MIB))
    folder = {"type": "ImageFolder", "args": {"root": str(photos / "class0")}}
    for path, spec in (("/loaders/new", {"dataset": "photos"}), ("/datasets/new", folder)):
        refused = container.request("PUT", path, json=spec)
        assert (refused.status_code, "No space" in refused.json()["detail"]) == (424, True)
        assert container.request("GET", path).status_code == 404
    assert len(list(container.client("photos"))) == 50
    filler.unlink()
    assert container.request("PUT", "/datasets/new", json=folder).is_success


def test_a_worker_that_leaks_is_replaced_between_tasks(container):
    (before,), restarts = container.worker_pids(), container.get("/pools")[0]["restarts"]
    with container.client("leaky") as loader:
        assert [int(batch[0, 0]) for batch in loader] == list(range(100))
    assert "it has grown by" in container.log
    assert before not in container.worker_pids()
    assert container.get("/pools")[0]["restarts"] == restarts  # None was killed at its work.


def test_a_sample_that_would_exhaust_the_machine_is_stopped_and_named(container):
    with pytest.raises(SampleError, match=r"sample 3 of 'runaway'.*too much memory"):
        list(container.client("runaway"))


def test_a_rank_that_stalls_or_never_comes_holds_up_no_other_and_is_named(rig):
    ranks = [rig.client("megabytes", rank=rank, world_size=3, tail="uneven", prefetch=1) for rank in range(2)]
    with ranks[0], ranks[1]:
        stalled = iter(ranks[1])
        next(stalled)
        assert len(order(ranks[0])) == 134
        streams = {each["rank"]: each for each in rig.get("/streams") if each["world_size"] == 3}
    assert streams[1]["lag"] > 100
    assert streams[1]["buffered_bytes"] <= 32 * MIB
    assert streams[0]["missing_ranks"] == [2]


def test_peers_get_the_same_bytes_and_groups_do_not_overlap(rig, threads):
    loaders = [
        rig.client("train", rank=number % 2, world_size=2, transport=TRANSPORTS[number % 3]) for number in range(8)
    ]
    runs = list(threads.map(run, loaders))
    assert all(each == runs[number % 2] for number, each in enumerate(runs))
    assert sorted(in_rank_order([[indices for _, indices, _ in each] for each in runs[:2]])) == list(range(50))
    assert all(loader.state_dict() == loaders[0].state_dict() for loader in loaders)


def test_a_resume_at_step_660_000_reads_no_skipped_sample(rig):
    with rig.client("noted", batch_size=4) as loader:
        loader.load_state_dict(loader.state_dict() | {"offset": 4 * 660_000})
        assert next(iter(loader))[1].tolist() == list(range(2_640_000, 2_640_004))
    assert min(map(int, (rig.folder / "reads.txt").read_text().split())) == 2_640_000


def unread_stream(server, body):
    sock = socket.create_connection(("127.0.0.1", server.port))
    sock.sendall(b"POST /stream HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body))
    return sock


def test_consumers_that_never_read_take_neither_unbounded_memory_nor_anothers_turn(rig):
    request = b'{"loader": "megabytes", "epochs": null, "options": {"batch_size": 8, "seed": %d}}'
    with contextlib.ExitStack() as stack:
        for seed in range(12):
            stack.enter_context(unread_stream(rig, request % seed))
        eventually(lambda: sum(each["buffered_bytes"] for each in rig.get("/streams")) > 48 * MIB)
        held = []
        with rig.client("megabytes", batch_size=8) as loader:
            for batch in itertools.islice(loader, 10):
                assert np.array_equal(batch[:, -1], loader.info.indices)
                held.append(file_bytes(rig, "batches"))
    assert max(held) <= 66 * MIB


def test_websockets_that_stop_between_two_batches_give_their_memory_back(rig):
    with contextlib.ExitStack() as stack:
        for rank in range(6):  # Each batch is an epoch, so an `end` frame follows it, and is what cannot be sent.
            sock = stack.enter_context(socket.create_connection(("127.0.0.1", rig.port)))
            unread = stack.enter_context(
                connect("ws://localhost/stream", sock=sock, max_queue=1, close_timeout=0, logger=logging.Logger("", 50))
            )
            place = {"rank": rank, "world_size": 800, "epochs": None}
            unread.send(json.dumps({"loader": "under-a-piece", **place}))
        eventually(lambda: len([each for each in rig.get("/streams") if each["batches"] > 2]) == 6)
        with rig.client("megabytes", batch_size=70, timeout=30) as whole_budget:
            assert len(list(itertools.islice(whole_budget, 2))) == 2


def test_a_stream_of_large_batches_gets_no_more_of_the_workers_than_one_of_small_batches(rig, threads):
    with rig.client("slow", batch_size=20) as greedy, rig.client("slow", batch_size=2) as modest:
        draining = threads.submit(list, greedy)
        eventually(lambda: greedy.stats.batches)
        before = greedy.stats.samples
        assert len(list(itertools.islice(modest, 100))) == 100
        assert greedy.stats.samples - before < 3 * 200  # Taking turns by batch would give it 2,000.
    assert draining.exception()  # It was still running when it was closed.


def test_overload_is_a_503_with_retry_after_which_the_client_waits_out(serve, threads):
    server = serve(None, "--max-streams", 2, "--memory", "64MiB")
    with contextlib.ExitStack() as stack:
        for _ in range(2):
            stack.enter_context(unread_stream(server, b'{"loader": "demo", "epochs": null}'))
        eventually(lambda: len(server.get("/streams")) == 2)
        for method, path, body in (("POST", "/stream", {"loader": "demo"}), ("GET", "/loaders/demo/batches/0", None)):
            refused = server.request(method, path, json=body)
            assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")
        attempts = [threads.submit(list, server.client("demo", transport=each, timeout=1.5)) for each in TRANSPORTS]
        for attempt in attempts:
            with pytest.raises(Unavailable, match="limit of 2 streams"):
                attempt.result()
        assert server.get("/healthz")
        waiting = threads.submit(list, server.client("demo", batch_size=100))
    assert len(waiting.result()) == 5

    # Requests that are never finished are held up to a limit, past which only large ones are refused.
    with contextlib.ExitStack() as stack:
        uploads = [stack.enter_context(socket.create_connection(("127.0.0.1", server.port), 20)) for _ in range(8)]
        before = status_bytes(server.process.pid, "RssAnon")
        for sock in uploads:
            sock.sendall(
                b"POST /stream HTTP/1.1\r\nHost: localhost\r\nContent-Length: 60000000\r\n\r\n" + bytes(50 * MIB)
            )
        assert uploads[-1].recv(12) == b"HTTP/1.1 503"
        assert status_bytes(server.process.pid, "RssAnon") - before < 200 * MIB
        assert len(list(server.client("demo", batch_size=100))) == 5


def test_a_worker_does_not_keep_the_orders_of_loaders_that_have_gone(serve_code):
    server = serve_code({"datasets": {"rows": hazard("Rows", length=1 << 16)}}, workers=1)
    (worker,) = server.worker_pids()

    def memory_after(seeds):
        for seed in seeds:
            with server.client("rows", shuffle=True, seed=seed) as loader:
                next(iter(loader))
        return status_bytes(worker, "RssAnon")

    settled = memory_after(range(40))
    assert memory_after(range(40, 140)) - settled < 10 * MIB  # Each order is half a MiB.
