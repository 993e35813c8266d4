import multiprocessing
import os
import pickle
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from dataservice.sources.index import Index
from dataservice_client.errors import ConfigError, DatasetChanged, LimitExceeded, StorageError
from tests.sources.making import build, rows, write


def saved(context, version, builds=None):
    def fill(writer):
        (builds if builds is not None else []).append(version)
        writer.add("numbers", np.arange(1000).reshape(-1, 2))
        writer.add_records("words", [b"one", b"", b"three"])
        writer.meta["version"] = version

    return Index.ensure(context, "family", version, fill)


def unmapped(index):
    return pickle.loads(pickle.dumps(index))


def test_an_index_is_built_once_however_many_ask_at_the_same_time(context):
    builds = []
    with ThreadPoolExecutor(8) as threads:
        indexes = list(threads.map(lambda _: unmapped(saved(context, "v", builds)), range(8)))
    assert builds == ["v"]
    assert [indexes[7].record("words", row) for row in range(3)] == [b"one", b"", b"three"]
    assert indexes[7]["numbers"][499].tolist() == [998, 999] and not indexes[7]["numbers"].flags.writeable


def test_a_builder_that_is_killed_leaves_nothing_that_is_taken_for_an_index(context):
    def die(writer):
        writer.add("numbers", np.zeros(1 << 18))
        os.kill(os.getpid(), signal.SIGKILL)

    child = multiprocessing.get_context("fork").Process(target=Index.ensure, args=(context, "family", "v", die))
    child.start()
    child.join()
    assert child.exitcode == -signal.SIGKILL and not list(context.state_dir.rglob("*.index"))
    index = saved(context, "v")
    assert {path.name for path in index.path.parent.iterdir()} <= {"v.index", "lock"}


def test_old_versions_are_pruned_but_not_recent_ones_or_one_in_use(context):
    in_use = saved(context, "0")
    idle = [unmapped(saved(context, str(version))) for version in range(1, 7)]
    assert sorted(path.stem for path in in_use.path.parent.glob("*.index")) == ["0", "4", "5", "6"]
    assert unmapped(in_use).meta["version"] == "0"
    with pytest.raises(DatasetChanged, match="refresh"):
        idle[0]["numbers"]


def test_a_worker_refuses_an_index_that_was_written_to(context):
    index = unmapped(saved(context, "v"))
    with index.path.open("r+b") as file:
        file.write(b"\xff")
    with pytest.raises(DatasetChanged, match="damaged"):
        index["numbers"]


def test_an_index_of_another_format_version_is_rebuilt(context):
    builds = []
    path = saved(context, "v", builds).path
    path.write_bytes(path.read_bytes()[:-1] + b"\xfe")
    assert saved(context, "v", builds)["numbers"].shape == (500, 2) and len(builds) == 2


def test_a_state_directory_that_cannot_be_written_is_a_storage_error(context):
    (context.state_dir / "indexes").write_text("in the way")
    with pytest.raises(StorageError, match="cannot build the index"):
        saved(context, "v")


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        (["b/2.jsonl", "a/1.jsonl"], [2, 1]),
        ("*/*.jsonl", [1, 2, 3]),
        ("**/*.jsonl", [1, 2, 3, 4]),
        ("b/{3..2}.jsonl", [3, 2]),
        ("{b,a}/[12].jsonl", [2, 1]),
        ("b", [2, 3, 4]),
        ("b/run [2]/4.jsonl", [4]),
        ("b/run [2]/*.jsonl", [4]),
    ],
)
def test_a_path_may_be_a_list_a_glob_a_brace_pattern_or_a_folder(context, tmp_path, path, expected):
    names = {"a/1.jsonl": 1, "b/2.jsonl": 2, "b/3.jsonl": 3, "b/run [2]/4.jsonl": 4, "b/._2.jsonl": 0}
    write(tmp_path, {name: f'{{"n": {number}}}' for name, number in names.items()})
    assert [row["n"] for row in rows(build(context, "Jsonl", path=path))] == expected


@pytest.mark.parametrize(
    ("path", "error", "message"),
    [
        ("*.jsonl", ConfigError, "matches no file"),
        ("{0..1}.jsonl", ConfigError, r"0\.jsonl does not exist"),
        ("{0..1.jsonl", ConfigError, "braces"),
        ("{0..99999999999}.jsonl", LimitExceeded, "limit"),
        ("{0..9999}{0..9999}.jsonl", LimitExceeded, "limit"),
    ],
)
def test_a_path_that_names_nothing_or_too_much_is_refused(context, path, error, message):
    with pytest.raises(error, match=message):
        build(context, "Jsonl", path=path)
