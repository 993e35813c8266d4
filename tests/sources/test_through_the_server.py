import numpy as np
import pytest

from dataservice_client.errors import DatasetChanged, SampleError
from tests.sources.making import TYPES, at, build, formats, png, shard, write
from tests.sources.stores import s3_environment


@pytest.fixture
def put(server):
    """Registers datasets on the shared server, and removes them afterwards."""
    names = set()

    def register(name, kind, **args):
        names.add(name)
        reply = server.request("PUT", f"/datasets/{name}", json={"type": kind, "args": args})
        assert reply.is_success, reply.text
        return name

    yield register
    for name in names:
        server.request("DELETE", f"/datasets/{name}")


def shades(loader):
    return [int(image.flat[0]) for batch in loader for image in batch["image"]]


@pytest.mark.parametrize("kind", TYPES)
def test_every_format_arrives_shuffled_and_the_same_from_the_cache(server, put, context, tmp_path, kind):
    files, args = formats()[kind]
    args = at(write(tmp_path, files), args)
    source = build(context, kind, **args)
    with server.client(put("format", kind, **args), batch_size=4, shuffle=True) as loader:
        for _ in range(2):
            seen = []
            for batch in loader:
                seen += list(loader.info.indices)
                samples = [source[int(index)] for index in loader.info.indices]
                assert list(batch) == list(samples[0])
                assert all(np.array_equal(batch[name], [sample[name] for sample in samples]) for name in batch)
            assert sorted(seen) == list(range(6))


def test_damaged_images_are_named_or_skipped_the_same_way_each_time(server, put, tmp_path):
    files = {f"a/{number:02}.png": png(number) for number in range(12)}
    write(tmp_path, files | {"a/03.png": b"", "a/04.png": png(4)[:70], "a/09.png": b"<html>"})
    name = put("damaged", "ImageFolder", root=str(tmp_path))
    with server.client(name, batch_size=3) as loader, pytest.raises(SampleError, match=r"03\.png"):
        list(loader)
    with server.client(name, batch_size=3, on_error="skip") as loader:
        assert shades(loader) == shades(loader) == [0, 1, 2, 5, 6, 7, 8, 10, 11]


def test_a_refresh_brings_new_pixels_and_a_stream_never_mixes_versions(server, put, tmp_path):
    write(tmp_path, {f"a/{number}.png": png(number) for number in range(4)})
    name = put("changing", "ImageFolder", root=str(tmp_path))
    write(tmp_path, {"a/2.png": png(22)})
    with server.client(name, batch_size=2) as loader, pytest.raises(DatasetChanged):
        list(loader)
    for shade in (22, 33):
        write(tmp_path, {"a/2.png": png(shade)})
        assert server.request("POST", f"/datasets/{name}/refresh").is_success
        with server.client(name, batch_size=2) as loader:
            assert shades(loader) == shades(loader) == [0, 1, shade, 3]


def test_a_server_reads_from_s3(serve, seaweed):
    url = seaweed.put("served", {"0.tar": shard(range(10)), "1.tar": shard(range(10, 20))})
    config = {"datasets": {"shards": {"type": "WebDataset", "args": {"path": url}}}}
    with serve(config, env=s3_environment(seaweed.endpoint)).client("shards", batch_size=4, shuffle=True) as loader:
        assert sorted(shades(loader)) == list(range(20))
