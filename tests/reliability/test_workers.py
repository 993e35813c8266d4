import itertools
import os
import signal

import psutil
import pytest

from dataservice_client import SampleError
from tests.batches import digest, run
from tests.reliability.rigs import family, hazard, is_gone
from tests.servers import eventually


def pool(server, name="default"):
    return next(each for each in server.get("/pools") if each["name"] == name)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSEGV, signal.SIGTERM, signal.SIGSTOP])
def test_a_worker_that_is_hit_in_the_middle_of_a_batch_is_replaced_and_the_bytes_are_the_same(
    rig, trap, number, threads
):
    calm, restarts = run(rig.client("trap", batch_size=4)), pool(rig)["restarts"]
    others = run(rig.client("train"))
    trap.arm(rig)
    disturbed = threads.submit(run, rig.client("trap", batch_size=4, seed=number))
    (victim,) = map(psutil.Process, trap.caught())
    assert run(rig.client("train")) == others
    victim.send_signal(number)
    assert disturbed.result() == calm
    eventually(lambda: not victim.is_running())
    assert pool(rig)["restarts"] == restarts + 1


def test_a_worker_that_hangs_past_the_deadline_is_replaced(rig, trap, threads):
    calm = run(rig.client("trap", batch_size=4))
    trap.arm(rig)
    disturbed = threads.submit(run, rig.client("trap", batch_size=4, pool="hasty"))
    (hung,) = trap.caught()
    assert disturbed.result() == calm
    assert hung not in rig.worker_pids()


@pytest.mark.parametrize(("name", "cause"), [("segfault", "SIGSEGV"), ("exit", "status 3"), ("hang", "deadline")])
def test_a_sample_that_costs_every_worker_is_named_and_never_skipped(rig, name, cause):
    with pytest.raises(SampleError, match=f"sample 7 of '{name}' cost 3 workers.*{cause}") as caught:
        list(rig.client(name, batch_size=4, pool="hasty", on_error="skip"))
    assert caught.value.index == 7
    assert len(list(rig.client("rows", pool="hasty"))) == 21


def test_other_datasets_go_on_while_one_has_every_worker_stuck(rig, trap, threads):
    calm, others = run(rig.client("dead-mount", batch_size=2)), run(rig.client("train"))
    trap.arm(rig, 2)
    stuck = threads.submit(run, rig.client("dead-mount", batch_size=2, seed=1))
    trap.caught()
    assert run(rig.client("train", timeout=30)) == others
    assert not stuck.done()
    trap.release()
    assert stuck.result() == calm
    rig.request("PATCH", "/pools/default", json={"workers": 2})  # Or the stand-ins would stay a little longer.
    assert len(pool(rig)["workers"]) == 2


def test_a_worker_that_dies_while_it_writes_to_the_cache_leaves_no_bad_entry(rig):
    expected = run(rig.client("whole", batch_size=3), 2)
    assert run(rig.client("tearing", batch_size=3), 2) == expected
    assert (rig.folder / "torn").exists()
    hits = rig.get("/status")["cache"]["hits"]
    assert run(rig.client("tearing", batch_size=3, seed=1), 2) == expected
    assert rig.get("/status")["cache"]["hits"] >= hits + 24


def test_an_iterable_dataset_outlives_the_worker_that_reads_it(rig):
    options = {"batch_size": 2, "prefetch": 1, "transport": "shared"}
    calm, batches = [digest(batch) for batch in rig.client("counting", **options)], []
    for step, batch in enumerate(rig.client("counting", **options)):
        batches.append(digest(batch))
        for worker in pool(rig)["workers"] if step % 8 == 1 else ():
            os.kill(worker["pid"], signal.SIGKILL)
    assert batches == calm


def test_a_pool_is_resized_while_it_is_busy(rig):
    calm, sizes, batches = run(rig.client("train"), 3), itertools.cycle([5, 1, 3]), []
    loader = rig.client("train", prefetch=1, transport="shared")
    for batch in itertools.chain(loader, loader, loader):
        batches.append((loader.info.epoch, loader.info.indices.tolist(), digest(batch)))
        assert rig.request("PATCH", "/pools/default", json={"workers": next(sizes)}).is_success
    assert batches == calm
    rig.request("PATCH", "/pools/default", json={"workers": 2})
    eventually(lambda: len(family(rig)) == 1 + 2 + 1)


def test_a_killed_server_leaves_no_process_whether_busy_stopped_or_opening_a_dataset(
    serve_code, tmp_path, trap, threads
):
    datasets = {
        "trap": hazard("Trap", length=4, at=[0], folder=trap.folder),
        "slow": hazard("SlowToOpen", length=1, gate=tmp_path / "gate", reports=False),
    }
    server = serve_code({"datasets": datasets}, workers=3)
    trap.arm(server)
    (tmp_path / "gate").touch()
    threads.submit(server.request, "GET", "/loaders/trap/batches/0")
    threads.submit(server.request, "POST", "/datasets/slow/refresh")
    (busy,) = trap.caught()
    eventually(lambda: server.get("/datasets/slow")["progress"] and len(family(server)) == 5)
    os.kill(next(pid for pid in server.worker_pids() if pid != busy), signal.SIGSTOP)
    processes = family(server)
    server.kill()
    eventually(lambda: all(map(is_gone, processes)))
