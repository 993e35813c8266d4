import json
import threading

import numpy as np
import pytest
import safetensors.numpy
from websockets.sync.client import connect

from dataservice_client import frames, wire
from tests.batches import AUGMENT, TO_FLOAT, copy_user_code, order, run, user
from tests.servers import eventually

JSON = {"Accept": "application/json"}


def split(data):
    """Cut a stream into its files."""
    while data:
        start = 8 + wire.header_size(data[:8])
        end = start + wire.parse_header(data[8:start]).size
        yield data[:end]
        data = data[end:]


def test_the_batch_route_gives_each_ranks_every_step_as_the_stream_has_it(lab):
    for rank in range(3):
        loader = lab.client("train", rank=rank, world_size=3)  # 50 samples: the last step borrows.
        loader.set_epoch(2)
        place = {"epoch": 2, "rank": rank, "world_size": 3}
        for step, batch in enumerate(loader):
            tensors = safetensors.numpy.load(lab.request("GET", f"/loaders/train/batches/{step}", params=place).content)
            assert np.array_equal(tensors["image"], batch["image"])
            assert np.array_equal(tensors[frames.INDICES], loader.info.indices)
        for beyond in (step + 1, step + 2, 10**9):
            assert lab.request("GET", f"/loaders/train/batches/{beyond}", params=place).status_code == 404


@pytest.mark.parametrize("batch_size", [2, 40])
def test_the_batch_route_gives_json_when_asked(lab, batch_size):
    reply = lab.get("/loaders/train/batches/0", params={"batch_size": batch_size}, headers=JSON)
    loader = lab.client("train", batch_size=batch_size)
    image = reply["batch"]["image"]
    assert np.array_equal(np.array(image["data"], image["dtype"]).reshape(image["shape"]), next(iter(loader))["image"])
    assert (reply["indices"], reply["valid"]) == (loader.info.indices.tolist(), [True] * batch_size)


def test_an_iterable_datasets_steps_can_be_asked_for_singly(lab):
    reply = lab.get("/loaders/counting/batches/5", params={"batch_size": 4}, headers=JSON)
    assert reply["batch"][0]["data"] == [20]
    assert lab.request("GET", "/loaders/counting/batches/6", params={"batch_size": 4}).status_code == 404


def test_the_sample_route_gives_one_decoded_sample(lab):
    first = next(iter(lab.client("photos", batch_size=None)))
    assert np.array_equal(
        safetensors.numpy.load(lab.request("GET", "/datasets/photos/samples/0").content)["image"], first["image"]
    )
    assert lab.get("/datasets/structured/samples/1", headers=JSON)["batch"]["text"] == "<b>1</b> 猫\n"
    assert lab.request("GET", "/datasets/photos/samples/50").status_code == 404


def test_a_plain_stream_is_finished_safetensors_files_end_to_end_over_http_and_websocket(lab):
    request = {"loader": "train", "options": {"batch_size": 20, "transforms": AUGMENT + TO_FLOAT}}
    files = list(split(lab.request("POST", "/stream", content=json.dumps(request)).content))
    assert [frames.parse(*wire.load(file)).kind for file in files] == ["open", "batch", "batch", "batch", "end"]
    for file, batch in zip(files[1:-1], lab.client("train", **request["options"]), strict=True):
        assert np.array_equal(safetensors.numpy.load(file)["image"], batch["image"])
    with connect(lab.url.replace("http", "ws") + "/stream", proxy=None) as socket:
        socket.send(json.dumps(request))
        assert b"".join(socket) == b"".join(files)


def test_a_failure_after_the_first_byte_is_the_streams_last_frame(lab):
    reply = lab.request("POST", "/stream", json={"loader": "raising", "options": {"batch_size": 8}})
    found = [frames.parse(*wire.load(file)) for file in split(reply.content)]
    assert [frame.kind for frame in found] == ["open", "batch", "batch", "error"]
    assert (found[-1].info["error"], found[-1].info["index"]) == ("SampleError", 17)


@pytest.mark.parametrize(
    ("method", "path", "body", "status", "cause"),
    [
        ("POST", "/stream", {"loader": "train", "rank": 2, "world_size": 2}, 422, "rank=2"),
        ("POST", "/stream", {"loader": "train", "options": {"batch_size": 0}}, 422, "options.batch_size"),
        ("POST", "/stream", {"loader": "train", "offset": 51}, 422, "offset=51"),
        ("POST", "/stream", {"loader": "train", "fingerprint": "0"}, 409, "fingerprint"),
        ("POST", "/stream", {"loader": "train", "options": {"pool": "other"}}, 404, "pool 'other'"),
        ("POST", "/stream", b'{"loader": ', 422, "not JSON"),
        ("POST", "/stream", b'{"loader": "train", "rank": NaN}', 422, "rank"),
        ("GET", "/loaders/train/batches/0?epoch=x", None, 422, "epoch"),
        ("GET", "/datasets/fotos", None, 404, "did you mean 'photos'"),
        ("PUT", "/datasets/photos", {"type": "Demo"}, 409, "config file"),
        ("PUT", "/datasets/new", {"type": "ImageFolder", "args": {"root": "/etc"}}, 403, "--data-root"),
        ("PUT", "/datasets/new", {"type": "Imagefolder"}, 422, "did you mean 'ImageFolder'"),
        ("PUT", "/datasets/.new", {"type": "Demo"}, 422, "name"),
        ("PUT", "/loaders/new", {"dataset": "n3", "transforms": ["Resize"]}, 422, "'size' is required"),
        ("PUT", "/loaders/new", {"dataset": "n3", "shufle": True}, 422, "did you mean 'shuffle'"),
        ("PATCH", "/pools/default", {"workers": 0}, 422, "workers"),
        ("POST", "/samplers/preview", {"sampler": "RandomSampler"}, 422, "exactly one of"),
    ],
)
def test_bad_input_gets_a_4xx_that_names_the_cause(lab, method, path, body, status, cause):
    reply = lab.request(method, path, **{"content" if isinstance(body, bytes) else "json": body})
    assert (reply.status_code, cause in reply.json()["detail"]) == (status, True), reply.text


def test_the_sampler_routes_list_the_types_and_show_what_a_stream_would_get(lab):
    assert {"PKSampler", "CyclicSampler"} <= {each["name"] for each in lab.get("/samplers")}
    options = {
        "sampler": {"type": "RandomSampler", "args": {"num_samples": 12}},
        "batch_size": 4,
        "rank": 1,
        "world_size": 2,
    }
    for rows in ({"dataset": "n21"}, {"length": 21}):
        shown = lab.request("POST", "/samplers/preview", json={**options, **rows}).json()
        assert (shown["batches"], shown["complete"]) == (order(lab.client("n21", **options)), True)
    endless = lab.request(
        "POST", "/samplers/preview", json={"batch_sampler": "CyclicSampler", "length": 3, "limit": 7}
    ).json()
    assert (endless["indices"], endless["steps"], endless["complete"]) == ([0, 1, 2, 0, 1, 2, 0], None, False)


def test_registered_specs_survive_a_restart_and_deleted_ones_stay_gone(serve, photos):
    server = serve(None, "--data-root", photos.parent)
    for name in ("kept", "gone"):
        assert (
            server.request("PUT", f"/datasets/{name}", json={"_target_": "ImageFolder", "root": photos.name}).json()[
                "length"
            ]
            == 50
        )
    assert server.request(
        "PUT", "/loaders/small", json={"dataset": "kept", "batch_size": 8, "shuffle": True, "transforms": AUGMENT}
    ).is_success
    assert server.request("DELETE", "/datasets/kept").status_code == 409
    assert server.request("DELETE", "/datasets/gone").status_code == 204
    before = run(server.client("small"))
    server.kill()
    server.start()
    assert {each["name"] for each in server.get("/datasets")} == {"demo", "kept"}
    assert run(server.client("small")) == before
    assert server.request("DELETE", "/loaders/small").status_code == 204
    assert server.request("GET", "/loaders/small").status_code == 404


def test_stored_specs_of_format_1_open(serve, tmp_path):
    stored = {
        "datasets/old.json": {"format": 1, "spec": {"type": "Demo", "args": {"length": 9}}, "base": "/"},
        "loaders/older.json": {"format": 1, "spec": {"dataset": "old", "batch_size": 5, "tail": "pad"}},
    }
    for name, record in stored.items():
        (path := tmp_path / ".state" / "specs" / name).parent.mkdir(parents=True)
        path.write_text(json.dumps(record))
    assert order(serve().client("older")) == [[0, 1, 2, 3, 4], [5, 6, 7, 8]]


def test_a_loader_runs_in_the_pool_that_it_names_and_resizing_changes_no_byte(serve, tmp_path):
    copy_user_code(tmp_path)
    loaders = {"own": {"dataset": "d", "batch_size": 2, "pool": "side"}}
    config = {
        "datasets": {"d": user("Draws", length=60, seconds=0.002)},
        "loaders": loaders,
        "pools": {"side": {"workers": 1}},
    }
    server = serve(config, workers=1)
    expected, loader, found = run(server.client("d", batch_size=2)), server.client("own", prefetch=1), []
    for size in (3, 1, 2):
        pool = server.request("PATCH", "/pools/side", json={"workers": size}).json()
        assert len(pool["workers"]) == size
        loader.set_epoch(0)
        found.append(run(loader))
    assert found == [expected] * 3
    assert {pool["name"]: pool["size"] for pool in server.get("/pools")} == {"default": 1, "side": 2}


def test_prefetch_runs_on_into_the_next_epoch_and_stops_with_its_client(lab):
    def mine():
        return [stream for stream in lab.get("/streams") if stream["loader"] == "wide" and stream["world_size"] == 2]

    with lab.client("wide", batch_size=4, rank=1, world_size=2) as loader:
        list(loader)
        assert eventually(lambda: [stream for stream in mine() if stream["epoch"] >= 1])[0]["missing_ranks"] == [0]
    eventually(lambda: not mine())


def test_peers_that_ask_for_the_same_batches_have_them_made_once(serve, tmp_path):
    copy_user_code(tmp_path)
    server = serve({"datasets": {"d": user("Draws", length=80, seconds=0.002, notes=str(tmp_path))}})
    request = {"loader": "d", "options": {"batch_size": 4}, "rank": 1, "world_size": 2}
    replies, together = [], threading.Barrier(4)

    def peer():
        with connect(server.url.replace("http", "ws") + "/stream", proxy=None) as socket:
            together.wait()
            socket.send(json.dumps(request))
            replies.append(b"".join(socket))

    peers = [threading.Thread(target=peer) for _ in range(4)]
    for action in ("start", "join"):
        for thread in peers:
            getattr(thread, action)()
    assert (len(replies), len(set(replies))) == (4, 1)
    assert len((tmp_path / "reads.txt").read_text().split()) == 40
