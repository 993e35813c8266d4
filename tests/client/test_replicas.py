import json
import os
import shutil
import signal
import socket
import threading
from contextlib import ExitStack

import numpy as np
import pytest
from PIL import Image

from dataservice_client import DataLoaderClient
from dataservice_client.balance import Balance, Tally
from dataservice_client.errors import (
    CollateError,
    Conflict,
    DatasetChanged,
    SampleError,
    StorageError,
    Unauthorized,
    Unavailable,
)
from tests.servers import Server, eventually

TOKEN = "secret"
CODE = """
import os, time
from pathlib import Path
import numpy as np
from dataservice_client.errors import StorageError

class Things:
    def __init__(self, kind="plain", cached=True, length=60):
        self.kind, self.deterministic, self.length = kind, cached, length

    def __len__(self):
        return self.length

    def __getitem__(self, i):
        if self.kind == "bad" and (i % 5 == 2 or 16 <= i < 24):
            raise ValueError(f"sample {i} is bad")
        if self.kind == "timed":
            brake = Path(__file__).with_name(f"brake-{os.environ['NUMBER']}")
            time.sleep(float(brake.read_text()) if brake.exists() else 0.001)
        if self.kind == "unmounted" and (i == 40 or os.environ["NUMBER"] == "1"):
            raise StorageError("the disk has gone")
        if self.kind == "mixed":
            return {"x": 0.5 if i == 21 else i}
        if self.kind == "ragged":
            return np.zeros(3 if i == 21 else 2)
        if self.kind == "large":
            return {"image": np.full((256, 256, 3), i % 256, np.uint8)}
        return {"x": np.full(3, i, np.float32), "name": f"n{i}", "pair": (i, [b"b" * i, i / 2])}

class Flow:
    def __iter__(self):
        return iter(range(41))
"""
AUGMENT = [
    {"type": "RandomResizedCrop", "args": {"size": 16}},
    {"type": "ToTensor"},
    {"type": "Normalize", "args": {"mean": [0.5, 0.4, 0.3], "std": [0.2, 0.2, 0.2]}},
    {"type": "RandomErasing", "args": {"value": "random"}},
]


def things(**arguments):
    return {"type": "things.Things", "args": arguments}


@pytest.fixture(scope="module")
def started(tmp_path_factory):
    folder = tmp_path_factory.mktemp("replicas")
    (folder / "things.py").write_text(CODE)
    for number, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (50, 24, 32, 3), np.uint8)):
        (folder / "photos" / str(number % 3)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / "photos" / str(number % 3) / f"{number}.png")
    datasets = {
        "photos": {"type": "ImageFolder", "args": {"root": "photos"}},
        "flow": {"type": "things.Flow"},
        "steps": things(cached=False),
        "bad-steps": things(kind="bad", cached=False),
        "timed": things(kind="timed", cached=False, length=10**6),
        "large": things(kind="large", length=360),
        **{kind: things(kind=kind) for kind in ("plain", "bad", "mixed", "ragged", "unmounted")},
    }
    (folder / "config.yaml").write_text(json.dumps({"datasets": datasets}))
    # The same data and code in another place: it has the same fingerprint, but a version of its own.
    copy = shutil.copytree(folder, tmp_path_factory.mktemp("elsewhere") / "copy", copy_function=shutil.copyfile)
    with ExitStack() as stack:
        servers = []
        for number, home in enumerate((folder, folder, copy)):
            flags = "--cache-size", "32MiB", "--peers-file", folder / f"peers-{number}"
            details = {"workers": 1, "token": TOKEN, "env": {"NUMBER": str(number)}, "wait": False}
            servers.append(stack.enter_context(Server(folder / str(number), home / "config.yaml", *flags, **details)))
        for server in servers:
            server.wait_until_ready()
        yield servers


@pytest.fixture
def replicas(started):
    """Three replicas, whatever the last test did to them."""
    for server in started:
        if server.process.poll() is not None:
            server.start()
    yield started
    for server in started:
        server.process.send_signal(signal.SIGCONT)
    for pattern in ("peers-*", "brake-*"):
        for path in started[0].folder.parent.glob(pattern):
            path.unlink()


def client(servers, name, **options):
    urls = [getattr(server, "url", server) for server in servers]
    return DataLoaderClient(urls, name, **{"token": TOKEN, "timeout": 60, "batch_size": 8, **options})


def exactly(value):
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tobytes()
    if isinstance(value, dict):
        return [(name, exactly(item)) for name, item in value.items()]
    return (type(value), [*map(exactly, value)]) if isinstance(value, list | tuple) else value


def record(loader, batch):
    info = loader.info
    return exactly([batch, info.indices, info.valid, info.epoch, info.step, info.skipped, info.state])


def run(loader, epochs=2):
    with loader:
        return [record(loader, batch) for _ in range(epochs) for batch in loader]


def samples_sent(server):
    return sum(stream["samples"] for stream in server.get("/streams"))


def read_until(batches, condition):
    """Keep a stream flowing until something has happened, and check that it counts on without a gap."""

    def step():
        for _ in range(5):
            batches.numbers += next(batches.iterator)["pair"][0].tolist()
        return condition()

    eventually(step, 60)
    assert batches.numbers == list(range(len(batches.numbers)))


class Counting:
    def __init__(self, servers, **options):
        self.loader = client(servers, "timed", batch_size=2, prefetch=1, **options)
        self.iterator, self.numbers = iter(self.loader), []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.loader.close()


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("photos", {"shuffle": True, "transforms": AUGMENT}),
        ("photos", {"transforms": AUGMENT, "batch_transforms": [{"type": "Mixup", "args": {"num_classes": 3}}]}),
        ("photos", {"batch_size": 1, "transport": "http"}),
        ("plain", {"shuffle": True, "transport": "websocket"}),
        ("plain", {"rank": 6, "world_size": 7, "batch_size": 4, "tail": "pad"}),
        ("plain", {"rank": 6, "world_size": 7, "batch_size": 4, "tail": "uneven"}),
        ("steps", {"rank": 6, "world_size": 7, "batch_size": 4, "tail": "uneven"}),
        ("steps", {"rank": 1, "world_size": 7, "batch_size": 4, "shuffle": True}),
        ("steps", {"batch_size": 64}),
        ("steps", {"batch_size": 64, "drop_last": True}),
        ("flow", {}),
        ("bad", {"on_error": "skip"}),
        ("bad", {"on_error": "skip", "shuffle": True, "batch_size": 20}),
        ("mixed", {}),
    ],
)
def test_replicas_give_what_one_server_gives(replicas, name, options):
    loader = client(replicas, name, **options)
    assert run(loader) == run(client(replicas[:1], name, **options))


@pytest.mark.parametrize("name", ["plain", "steps"])
def test_a_state_resumes_on_replicas_with_another_batch_size(replicas, name):
    with client(replicas[:1], name, shuffle=True) as first:
        next(iter(first))
        state = first.state_dict()
    one, several = (client(servers, name, shuffle=True, batch_size=7) for servers in (replicas[:1], replicas))
    one.load_state_dict(state)
    several.load_state_dict(state)
    assert run(several) == run(one)


@pytest.mark.parametrize(("name", "kind"), [("bad", SampleError), ("bad-steps", SampleError), ("ragged", CollateError)])
def test_replicas_fail_at_the_same_step_in_the_same_words(replicas, name, kind):
    def failure(servers):
        with client(servers, name, shuffle=True, batch_size=12) as loader, pytest.raises(kind) as caught:
            list(loader)
        return loader.stats.batches, caught.value.message

    assert failure(replicas) == failure(replicas[:1])


def test_a_fault_of_one_replica_moves_its_work_and_one_that_follows_the_sample_is_raised(replicas):
    with client(replicas, "unmounted") as loader, pytest.raises(StorageError, match="40"):
        list(loader)
    assert loader.stats.samples == 40


def test_asking_for_the_length_is_no_fault_of_any_replica(replicas, caplog):
    assert [len(client(replicas, "plain")) for _ in range(20)] == [8] * 20
    assert "not using" not in caplog.text


def test_caches_add_up_and_losing_a_replica_costs_only_its_share(replicas):
    def hit_rate(servers, epoch):
        with client(servers, "large", shuffle=True, batch_size=24, prefetch=1) as loader:
            loader.set_epoch(epoch)
            for _ in loader:
                pass
        counts = loader.stats.server
        return counts["hits"] / (counts["hits"] + counts.get("misses", 0))

    hit_rate(replicas, 0)  # 71 MB of samples, for caches of 34 MB each.
    assert hit_rate(replicas, 1) >= 0.9
    assert hit_rate(replicas[:2], 2) >= 0.55


@pytest.mark.parametrize(("name", "fault"), [("plain", signal.SIGKILL), ("steps", signal.SIGSTOP)])
def test_a_replica_that_dies_or_freezes_mid_epoch_changes_no_byte(replicas, name, fault):
    options = {"shuffle": True, "batch_size": 2, "prefetch": 1}
    with client(replicas, name, **options) as loader:
        seen = []
        while not loader.stats.reconnects:
            for batch in loader:
                seen.append(record(loader, batch))
                if len(seen) == 3:
                    replicas[1].process.send_signal(fault)
        seen += [record(loader, batch) for batch in loader]
    if fault == signal.SIGKILL:
        replicas[1].process.wait()
    assert seen == run(client(replicas[:1], name, **options), loader.info.epoch + 1)


def test_a_replica_that_was_down_is_used_when_it_returns(replicas):
    replicas[2].process.send_signal(signal.SIGSTOP)
    with Counting(replicas) as batches:
        read_until(batches, lambda: samples_sent(replicas[1]))
        replicas[2].process.send_signal(signal.SIGCONT)
        read_until(batches, lambda: samples_sent(replicas[2]) > 20)


def test_a_slow_replica_gets_fewer_steps(replicas):
    (replicas[0].folder.parent / "brake-1").write_text("0.02")
    with Counting(replicas) as batches:
        read_until(batches, lambda: 0 < 6 * samples_sent(replicas[1]) < samples_sent(replicas[0]) - 200)


def test_a_replica_that_hangs_on_a_sample_loses_its_steps(replicas):
    (replicas[0].folder.parent / "brake-1").write_text("600")
    with Counting(replicas) as batches:
        read_until(batches, lambda: len(batches.numbers) > 50)
    (replicas[0].folder.parent / "brake-1").unlink()
    for pid in replicas[1].worker_pids():
        os.kill(pid, signal.SIGKILL)


def test_a_client_given_one_url_learns_of_peers_now_and_later_and_outlives_that_url(replicas):
    peers = replicas[0].folder.parent / "peers-0"
    peers.write_text(f"{replicas[0].url}\n{replicas[1].url}\n")
    with Counting(replicas[:1]) as batches:
        read_until(batches, lambda: samples_sent(replicas[1]))
        peers.write_text("\n".join(server.url for server in replicas))
        read_until(batches, lambda: samples_sent(replicas[2]))
        replicas[0].process.send_signal(signal.SIGSTOP)
        read_until(batches, lambda: batches.loader.stats.reconnects)
        batches.loader.close()
        assert len(next(iter(batches.loader))["name"]) == 2


def test_a_peer_never_sees_the_clients_own_token(replicas):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        (replicas[0].folder.parent / "peers-0").write_text(f"http://127.0.0.1:{listener.getsockname()[1]}")
        assert len(run(client(replicas[:1], "plain"), 1)) == 8
        listener.settimeout(20)
        with listener.accept()[0] as visitor:
            heard = visitor.recv(65536)
    assert b"Bearer " in heard and TOKEN.encode() not in heard


def test_every_address_of_a_name_is_a_replica_and_new_ones_are_found(replicas, monkeypatch):
    first = replicas[0]
    addresses, resolve = ["127.0.0.1"], socket.getaddrinfo

    def resolver(host, *arguments, **details):
        hosts = addresses if host == "replicas.test" else [host]
        return [found for each in hosts for found in resolve(each, *arguments, **details)]

    monkeypatch.setattr(socket, "getaddrinfo", resolver)
    details = {"workers": 1, "token": TOKEN, "env": {"NUMBER": "3"}, "port": first.port}
    with (
        Server(first.folder.parent / "3", first.config, "--host", "127.0.0.2", **details) as second,
        Counting([f"http://replicas.test:{first.port}"]) as batches,
    ):
        second.url = f"http://127.0.0.2:{first.port}"
        read_until(batches, lambda: samples_sent(first))
        addresses.append("127.0.0.2")
        read_until(batches, lambda: samples_sent(second))
        assert batches.loader.stats.reconnects == 0


def test_one_server_reached_twice_is_used_once_and_needs_no_thread_of_its_own(replicas):
    url = replicas[0].url
    eventually(lambda: not replicas[0].get("/streams"))
    with Counting([url, url.replace("127.0.0.1", "localhost")]) as batches:
        read_until(batches, lambda: len(replicas[0].get("/streams")) == 1)
        eventually(lambda: "dataservice-replica" not in {thread.name for thread in threading.enumerate()})


def test_a_replica_with_other_data_or_another_build_is_refused(replicas, caplog):
    folder = replicas[0].folder.parent
    (folder / "patched").mkdir()
    (folder / "patched" / "sitecustomize.py").write_text("import simplejpeg; simplejpeg.__version__ += '.post1'")
    details = {"workers": 1, "token": TOKEN, "env": {"NUMBER": "4", "PYTHONPATH": str(folder / "patched")}}
    with Server(folder / "4", replicas[0].config, "--set", "datasets.plain.args.length=61", **details) as odd:
        with pytest.raises(DatasetChanged, match=f"{odd.port}.* fingerprint"):
            run(client([replicas[0], odd], "plain"))
        with pytest.raises(Conflict, match="library build"):
            run(client([replicas[0], odd], "steps"))
        # One that turns up while a job runs must not end the job.
        odd.process.send_signal(signal.SIGSTOP)
        try:
            with Counting([replicas[0], odd]) as batches:
                read_until(batches, lambda: True)
                odd.process.send_signal(signal.SIGCONT)
                read_until(batches, lambda: "library build" in caplog.text)
                assert not samples_sent(odd)
        finally:
            odd.process.send_signal(signal.SIGCONT)


def test_a_wrong_token_is_an_error_and_not_an_outage(replicas):
    with pytest.raises(Unauthorized):
        run(client(replicas, "plain", token="wrong"))


def test_when_no_replica_answers_the_error_names_each():
    with socket.socket() as one, socket.socket() as other:
        for sock in (one, other):
            sock.bind(("127.0.0.1", 0))
        ports = [sock.getsockname()[1] for sock in (one, other)]
        with pytest.raises(Unavailable, match=f"{ports[0]}: .*refused.*{ports[1]}: .*refused"):
            run(client([f"http://127.0.0.1:{port}" for port in ports], "plain", timeout=0.5))


def judged(balance, by, speeds, *, waited=1.0, missing=()):
    tallies = {
        name: Tally(received=100, made=100, working=100 / speed, **{"misses" if name in missing else "hits": 100})
        for name, speed in speeds.items()
    }
    balance.judge(tallies, 1.0, waited, by)
    return list(balance.weights(speeds).values())


def test_steps_follow_speed_but_not_noise_and_only_if_the_trainer_waits():
    balance = Balance()
    assert judged(balance, "steps", {"a": 100, "b": 88, "c": 110}) == [1, 1, 1]
    assert judged(balance, "steps", {"a": 100, "b": 25, "c": 100}, waited=0) == [1, 1, 1]
    assert judged(balance, "steps", {"a": 100, "b": 25, "c": 100}) == [1, 0.25, 1]
    assert judged(balance, "steps", {"a": 100, "b": 30, "c": 95}) == [1, 0.25, 1]
    assert judged(balance, "steps", {"a": 100, "b": 97, "c": 100}, waited=0) == [1, 1, 1]


def test_rows_leave_their_homes_only_for_a_replica_that_stays_really_slow():
    balance, slow = Balance(), {"a": 100, "b": 12, "c": 90}
    for _ in range(3):
        assert judged(balance, "rows", {"a": 100, "b": 50, "c": 100}) == [1, 1, 1]
        assert judged(balance, "rows", slow, missing="b") == [1, 1, 1]
    assert judged(balance, "rows", slow) == [1, 1, 1]
    assert judged(balance, "rows", slow) == [1, 0.125, 1]


def test_a_replica_behind_a_thin_link_is_slow_however_fast_its_workers():
    balance = Balance()
    quick, thin = (Tally(received=100, reading=seconds, made=100, working=0.1) for seconds in (0.05, 0.9))
    assert balance.judge({"a": quick, "b": thin}, 1.0, 0.9, "steps")
    assert balance.weights({"a": 0, "b": 0}) == {"a": 1, "b": 0.111}
