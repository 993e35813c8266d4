import contextlib
import json
import socket
import struct
import zlib

import numpy as np
import pytest

from dataservice import limits
from dataservice_client import LimitExceeded, wire
from tests.reliability.fuzzing import odd_components
from tests.reliability.proxy import Proxy
from tests.reliability.rigs import (
    MIB,
    TRANSPORTS,
    Confined,
    assert_no_crash_in_the_log,
    hazard,
    status_bytes,
    with_code,
)


def png_header(side):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    return (
        b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0)) + chunk(b"IDAT", b"")
    )


@pytest.fixture(scope="module")
def capped(tmp_path_factory, photos):
    """A server with 3 GiB of address space a process."""
    folder = with_code(tmp_path_factory.mktemp("capped"))
    (folder / "bomb").mkdir()
    (folder / "bomb" / "a.png").write_bytes(png_header(60_000))
    datasets = {
        "demo": {"type": "Demo", "args": {"length": 1 << 22}},
        "photos": {"type": "ImageFolder", "args": {"root": photos}},
        "bomb": {"type": "ImageFolder", "args": {"root": "bomb"}},
        "reserving": hazard("Reserving", length=24),
        "megabytes": hazard("Rows", length=1 << 20, size=MIB),
    }
    details = {"first": [["ulimit", "-v", 3 << 20]], "env": {"OPENBLAS_NUM_THREADS": "1"}}
    with Confined(folder, {"datasets": datasets}, **details) as server:
        yield server
    assert_no_crash_in_the_log(server)


def loader(**options):
    return "PUT", "/loaders/past", json.dumps({"dataset": "photos", **options})


def resize(*size):
    return {"type": "Resize", "args": {"size": size}}


def scatter(**call):
    return (
        "POST",
        "/slice_scatter",
        json.dumps({"value": [1], "axes": [0], "starts": [0], "ends": [1], "strides": [1], **call}),
    )


PAST = {
    "depth": (("POST", "/stream", "[" * 100_000), "JSON depth"),
    "containers": (("POST", "/stream", lambda: "[" + "[]," * (1 << 21) + "[]]"), "JSON lists and objects"),
    "values": (("POST", "/stream", lambda: "[" + "0," * (1 << 24) + "0,0]"), "JSON values"),
    "chunked body": (("POST", "/stream", lambda: (bytes(MIB) for _ in range(65))), "body size"),
    "shape": (scatter(x={"dtype": "float64", "shape": [1 << 20] * 2, "data": [0]}), "limit"),
    "pixels": (("GET", "/datasets/bomb/samples/0", None), "pixels"),
    "batch of generated images": (("GET", "/loaders/demo/batches/0?batch_size=1000000", None), "in bytes"),
    "batch of a user's samples": (("GET", "/loaders/megabytes/batches/0?batch_size=1000000", None), "in bytes"),
    "batch size": (("GET", "/loaders/demo/batches/0?batch_size=2000000", None), str(limits.BATCH_SIZE)),
    "transforms": (loader(transforms=["RandomHorizontalFlip"] * 65), "64"),
    "output size": (loader(transforms=[resize(20_000, 20_000)]), "16384"),
    "world size": (("POST", "/stream", '{"loader": "demo", "world_size": 2000000}'), str(limits.WORLD_SIZE)),
}


@pytest.mark.parametrize("what", PAST)
def test_input_past_a_limit_gets_a_4xx_that_names_it(capped, what):
    (method, path, body), named = PAST[what]
    workers = capped.worker_pids()
    reply = capped.request(method, path, content=body() if callable(body) else body)
    assert capped.worker_pids() == workers
    assert reply.status_code in (413, 422), reply.text
    assert named in reply.json()["detail"]


@pytest.mark.parametrize(
    ("head", "status"),
    [(b"Content-Length: 67108865\r\n\r\n", b"413"), (b"X-Endless: " + b"x" * 2 * limits.HEADER_BYTES, b"400")],
    ids=["body", "headers"],
)
def test_a_request_that_is_too_large_is_refused_before_it_is_read(capped, head, status):
    with socket.create_connection(("127.0.0.1", capped.port), 20) as sock:
        sock.sendall(b"POST /stream HTTP/1.1\r\nHost: localhost\r\n" + head)
        assert sock.recv(12) == b"HTTP/1.1 " + status


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_large_batch_of_files_is_refused_on_every_transport(capped, transport):
    with pytest.raises(LimitExceeded, match="in bytes"):
        list(capped.client("photos", batch_size=50, transforms=[resize(16_000, 16_000)], transport=transport))


def test_a_sampler_that_is_parsed_aside_for_its_size_gives_its_order_through_a_cut(capped):
    indices = np.random.default_rng(0).permutation(200_000)
    options = {"sampler": {"type": "SubsetSampler", "args": {"indices": indices}}, "batch_size": 64, "prefetch": 1}
    for transport in TRANSPORTS:
        with Proxy(capped) as proxy, proxy.client("demo", transport=transport, **options) as stream:
            seen = []
            for _ in stream:
                seen += stream.info.indices.tolist()
                if stream.info.step == 0:
                    proxy.fail_after(0)
                if stream.stats.reconnects and stream.info.step > 20:
                    break
            assert seen == indices[: len(seen)].tolist()
    preview = {"sampler": {"type": "SubsetSampler", "args": indices.tolist()}, "length": 1 << 20, "limit": 5}
    assert capped.request("POST", "/samplers/preview", json=preview).json()["indices"] == indices[:5].tolist()


def test_no_odd_argument_of_a_component_is_a_server_error(rig):
    assert odd_components(rig, 150, seed=0) == []


def test_a_worker_that_runs_out_of_address_space_is_replaced_and_its_batch_redone(capped):
    assert capped.get("/status")["batch_memory"]["capacity"] <= 192 * MIB
    with capped.client("reserving") as stream:
        assert [int(batch[0, 0]) for batch in stream] == list(range(24))
    assert "status 12" in capped.log


def test_replies_that_are_never_read_count_against_the_budget(rig):
    before = status_bytes(rig.process.pid, "RssAnon")
    with contextlib.ExitStack() as stack:
        for step in range(3):
            sock = stack.enter_context(socket.create_connection(("127.0.0.1", rig.port), 20))
            sock.sendall(b"GET /loaders/megabytes/batches/%d?batch_size=20 HTTP/1.1\r\nHost: localhost\r\n\r\n" % step)
            assert sock.recv(12) == b"HTTP/1.1 200"
        assert status_bytes(rig.process.pid, "RssAnon") - before < 30 * MIB
    tensors, _ = wire.load(rig.request("GET", "/loaders/megabytes/batches/1?batch_size=20").content)
    assert tensors["__indices__"].tolist() == list(range(20, 40))
