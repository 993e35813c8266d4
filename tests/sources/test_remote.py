import multiprocessing
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from dataservice.engine.cache import SOUND
from dataservice.engine.cache_file import CacheFile
from dataservice.engine.loading import Loading
from dataservice.engine.rows import Faults, Rows
from dataservice.sources import buckets, web
from dataservice_client.errors import AccessDenied, ConfigError, DatasetChanged, StorageError
from tests.sources.making import TYPES, at, build, formats, npy, png, rows, shard, write
from tests.sources.stores import s3_environment


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(buckets, "FIRST_PAUSE", 0.001)
    monkeypatch.setattr(web, "FIRST_PAUSE", 0.001)


@pytest.fixture(params=["http", "s3"])
def served(request, sites, tmp_path, monkeypatch):
    """A shard of twenty samples on a server that can misbehave, and its URL."""
    site = sites()
    write(tmp_path, {"data/0.tar": shard(range(20))})
    for name, value in s3_environment(site.url).items():
        monkeypatch.setenv(name, value)
    return site, f"{site.url}/data/0.tar" if request.param == "http" else "s3://data/0.tar"


def same_as_local(context, tmp_path, kind, url):
    files, args = formats()[kind]
    local, remote = (
        build(context, kind, **at(write(tmp_path / "local", files), args)),
        build(context, kind, **at(url, args)),
    )
    remote.prefetch(np.arange(6))
    assert rows(remote) == rows(local) and remote.fingerprint == local.fingerprint
    assert build(context, kind, **at(url, args)).version == remote.version


@pytest.mark.parametrize("kind", TYPES)
def test_every_format_reads_from_s3_as_from_disk(s3, context, tmp_path, kind):
    same_as_local(context, tmp_path, kind, s3.put(f"formats/{kind}", formats()[kind][0]))


@pytest.mark.parametrize("kind", [kind for kind in TYPES if kind != "ImageFolder"])
def test_every_format_reads_from_a_web_server_as_from_disk(sites, context, tmp_path, kind):
    same_as_local(context, tmp_path, kind, f"{sites().url}/local")


def test_a_web_server_without_ranges_serves_what_can_be_copied_and_refuses_the_rest(sites, context, tmp_path):
    site = sites()
    site.ranges = False
    for kind in ("WebDataset", "Jsonl", "Parquet", "ListFile"):
        same_as_local(context, tmp_path, kind, f"{site.url}/local")
    write(tmp_path, {"x.npy": npy(np.zeros(9000))})
    with pytest.raises((ConfigError, StorageError), match="range requests"):
        build(context, "Arrays", fields={"x": f"{site.url}/x.npy"})


def test_a_listing_runs_over_several_pages_and_keeps_odd_names(s3, context):
    names = [f"many/a/{number:04}.png" for number in range(1010)]
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(lambda name: s3.store.put(name, b""), names))
    odd = {"b/猫 (2)+#%20?.PNG": png(7), "b/._x.png": b"", ".cache/x.png": b"", "b/notes.txt": b""}
    source = build(context, "ImageFolder", root=s3.put("many", odd), classes="s3://data/many")
    assert (len(source), source.classes, source[1010]["image"][0, 0, 0]) == (1011, ["a", "b"], 7)
    listing = "".join(f"{name}\t0\n" for name in [*names[:40], "many/a/absent.png"])
    listed = build(context, "ListFile", path=s3.put("lists", {"l.txt": listing}) + "/l.txt", root="s3://data")
    assert len(listed) == 41 and listed.read(39)["image"].data == b""


def test_globs_and_folders_work_in_a_bucket(s3, context):
    url = s3.put("shards", {"a/1.tar": shard([1]), "a/2.tar": shard([2]), "b/c/3.tar": shard([3]), "a/x.txt": b"x"})
    for pattern, shades in {"a/*.tar": [1, 2], "**/*.tar": [1, 2, 3], "b": [3], "*/[2].tar": [2]}.items():
        assert [row["image"] for row in rows(build(context, "WebDataset", path=f"{url}/{pattern}"))] == shades


def test_an_overwritten_object_is_an_error_then_a_new_version_and_never_a_stale_hit(s3, context):
    url = s3.put("changing", {"a/1.png": png(1), "a/2.png": png(2)})
    old = build(context, "ImageFolder", root=url)
    old.read(0)
    s3.put("changing", {"a/1.png": png(3), "a/2.png": png(4)})
    with pytest.raises(DatasetChanged, match=r"2\.png"):
        old.read(1)
    new = build(context, "ImageFolder", root=url)
    assert new.version != old.version and [row["image"] for row in rows(new)] == [3, 4]


def test_a_request_stays_under_its_url_root(s3, context):
    url = s3.put("open", {"l.txt": "../closed/1.png\t0\n", "m.txt": "s3://data/closed/1.png\t0\n", "a/1.png": png(1)})
    s3.put("closed", {"1.png": png(2)})
    asking = replace(context, trusted=False, roots=(url,))
    assert len(build(asking, "ImageFolder", root=url)) == 1
    for path in (f"{url}/l.txt", f"{url}/m.txt", f"{url}er/l.txt", f"{url}*/l.txt", f"{url}/{{..,x}}/closed/l.txt"):
        with pytest.raises(AccessDenied):
            build(asking, "ListFile", path=path)


def test_prefetched_samples_are_fetched_together_in_ranges_and_once(served, context):
    site, url = served
    source = build(context, "WebDataset", path=url)
    site.requests.clear()
    site.barrier = threading.Barrier(20)  # No reply comes until all twenty requests are open.
    source.prefetch(np.arange(20))
    assert [row["image"] for row in rows(source)] == list(range(20))
    assert len({span for _, span in site.requests}) == len(site.requests) == 20


def test_a_worker_that_helps_with_a_first_batch_fetches_its_part_together(served, context):
    site, url = served
    source, indices = build(context, "WebDataset", path=url), np.arange(20)
    loading = Loading(source, [], CacheFile.in_memory(1 << 20), Counter())
    site.barrier = threading.Barrier(20)
    with loading.held():
        loading.fill(Rows(indices, indices, indices, [None] * 20, Faults("shard", source, skip=False)))
    assert not site.barrier.broken and loading._section.entries(indices).min() > SOUND


def test_a_forked_worker_reads_after_its_parent_has(served, context):
    source = build(context, "WebDataset", path=served[1])
    source.prefetch(np.arange(3))
    source.read(0)

    def work():
        source.prefetch(np.arange(20))
        assert [row["image"] for row in rows(source)] == list(range(20))
        with pytest.raises(ConfigError, match="does not exist"):
            build(context, "WebDataset", path=served[1].replace("0.tar", "1.tar"))

    child = multiprocessing.get_context("fork").Process(target=work, daemon=True)
    child.start()
    child.join(30)
    child.kill()
    assert child.exitcode == 0 and len(build(context, "WebDataset", path=served[1])) == 20


def test_passing_faults_are_retried_and_a_lasting_one_is_a_storage_error(served, context):
    site, url = served
    source = build(context, "WebDataset", path=url)
    site.faults = ["cut", 500, 429, 503]
    assert source[5]["image"][0, 0, 0] == 5 and not site.faults
    site.faults = [503] * 20
    with pytest.raises(StorageError, match=r"0\.tar"):
        source.read(6)
    site.faults = []
    assert source[6]["image"][0, 0, 0] == 6


@pytest.mark.parametrize("contents", [shard(range(1, 21)), b"short"], ids=["same size", "shorter"])
def test_a_changed_object_is_noticed_by_a_ranged_read(served, context, tmp_path, contents):
    source = build(context, "WebDataset", path=served[1])
    write(tmp_path, {"data/0.tar": contents})
    with pytest.raises(DatasetChanged):
        source.read(7)


def test_the_disk_cache_saves_requests_and_a_damaged_entry_is_fetched_again(served, context):
    site, url = served
    source = build(context, "WebDataset", path=url)
    expected = rows(source)
    site.requests.clear()
    assert rows(source) == expected and not site.requests
    first, second, *_ = context.state_dir.glob("objects/*/*/*")
    first.write_bytes(b"")
    second.write_bytes(second.read_bytes()[::-1])
    assert rows(source) == expected and len(site.requests) == 2


@pytest.mark.parametrize(("size", "entries"), [("20KiB", 5), ("0", 0)])
def test_the_disk_cache_is_bounded(served, context, monkeypatch, size, entries):
    monkeypatch.setenv("DATASERVICE_OBJECT_CACHE_SIZE", size)
    source = build(context, "WebDataset", path=served[1])
    source.prefetch(np.arange(20))
    assert len(rows(source)) == 20
    assert len(list(context.state_dir.glob("objects/*/*/*"))) == entries


def test_a_request_is_not_redirected_out_of_its_roots(sites, context, tmp_path):
    allowed, other = sites(), sites()
    write(tmp_path, {"open/0.tar": shard([1]), "0.tar": shard([2])})
    allowed.redirects = {"/open/in.tar": "/open/0.tar", "/open/up.tar": "/0.tar", "/open/out.tar": f"{other.url}/0.tar"}
    asking = replace(context, trusted=False, roots=(f"{allowed.url}/open",))
    assert len(build(asking, "WebDataset", path=f"{allowed.url}/open/in.tar")) == 1
    for name in ("up.tar", "out.tar", "..?x", "%2e%2e/0.tar"):
        with pytest.raises(AccessDenied):
            build(asking, "WebDataset", path=f"{allowed.url}/open/{name}")
    write(tmp_path, {"root/l.txt": f"{other.url}/a.png\t0"})
    with pytest.raises(AccessDenied):
        build(replace(asking, roots=(str(tmp_path / "root"),)), "ListFile", path="root/l.txt")
    assert not other.requests and {path for path, _ in allowed.requests} <= {*allowed.redirects, "/open/0.tar"}
    assert rows(build(context, "WebDataset", path=f"{allowed.url}/open/out.tar"))[0]["image"] == 2


def test_without_credentials_the_clouds_own_are_used_only_if_the_operator_says_so(monkeypatch):
    monkeypatch.setattr("os.environ", {})
    assert all(map(buckets.is_anonymous, buckets.SCHEMES))
    monkeypatch.setattr("os.environ", {"AWS_ACCESS_KEY_ID": "key"})
    assert list(map(buckets.is_anonymous, buckets.SCHEMES)) == [False, True, True]
    monkeypatch.setattr("os.environ", {"DATASERVICE_MACHINE_CREDENTIALS": "1"})
    assert not any(map(buckets.is_anonymous, buckets.SCHEMES))


@pytest.mark.parametrize(
    ("scheme", "settings"),
    [
        ("gs", {"GOOGLE_BASE_URL": "@", "GOOGLE_BEARER_TOKEN": "token"}),
        ("az", {"AZURE_STORAGE_ENDPOINT": "@", "AZURE_STORAGE_ACCOUNT_NAME": "a", "AZURE_STORAGE_ACCOUNT_KEY": "a2V5"}),
    ],
)
def test_google_and_azure_urls_reach_the_endpoint_that_the_environment_names(
    sites, context, tmp_path, monkeypatch, scheme, settings
):
    write(tmp_path, {"data/0.tar": shard([4, 5])})
    for name, value in at(sites().url, settings).items():
        monkeypatch.setenv(name, value)
    assert [row["image"] for row in rows(build(context, "WebDataset", path=f"{scheme}://data/0.tar"))] == [4, 5]


def test_a_url_of_another_kind_is_refused(context):
    with pytest.raises(ConfigError, match="must begin with"):
        build(context, "Jsonl", path="file:///a.jsonl")
