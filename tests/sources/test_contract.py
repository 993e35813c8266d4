"""What the engine relies on, for every format alike."""

import os
import pickle
import shutil

import numpy as np
import pytest

from dataservice.imaging import Encoded
from dataservice_client.errors import AccessDenied, DataServiceError, DatasetChanged
from tests.sources.making import TYPES, at, build, formats, rows, write

pytestmark = pytest.mark.parametrize("kind", TYPES)


@pytest.fixture
def made(kind, context, tmp_path):
    """Writes the files, and returns the source and the path of the file that holds its first sample."""

    def make(folder="root/data", seed=0, context=context, rewrite=True):
        files, args = formats(seed)[kind]
        if rewrite:
            write(tmp_path / folder, files)
        return build(context, kind, **at(tmp_path / folder, args)), tmp_path / folder / next(iter(files))

    return make


def test_the_fast_paths_give_what_reading_one_by_one_gives(made):
    source, first = made()
    assert len(source) == 6 and len(pickle.dumps(source)) < 4000 and first.name in source.locate(0)
    order = np.array([5, 0, 3, 3])
    source.prefetch(order)
    samples = [source[index] for index in order.tolist()]
    if "image" in samples[0]:
        assert next(iter(samples[0])) == "image"
        assert (samples[0]["image"].dtype, samples[0]["image"].shape[2]) == (np.uint8, 3)
        assert isinstance(source.read(0)["image"], Encoded) == source.decodes
    if "label" in samples[0]:
        assert type(samples[0]["label"]) in (int, np.int64)
        assert source.labels()[order].tolist() == [sample["label"] for sample in samples]
    for columns, skipped in ((source.read_columns(order), 0), (source.index_columns(order), 1)):
        if columns is not None:
            assert list(columns) == list(samples[0])[skipped:]
            for name, column in columns.items():
                expected = np.array([sample[name] for sample in samples])
                assert column.flags.c_contiguous and column.flags.writeable and column.dtype == expected.dtype
                assert np.array_equal(column, expected)


def test_a_restart_keeps_the_version_and_a_copy_keeps_the_fingerprint(made, tmp_path):
    (source, _), (again, _) = made(), made(rewrite=False)
    shutil.copytree(tmp_path / "root/data", tmp_path / "elsewhere")
    moved, _ = made("elsewhere", rewrite=False)
    assert source.version == again.version != moved.version
    assert source.fingerprint == again.fingerprint == moved.fingerprint


def test_new_contents_give_a_new_version_even_with_the_old_modification_time(made, tmp_path, kind):
    old, _ = made()
    before = rows(old)
    times = {path: path.stat().st_mtime_ns for path in (tmp_path / "root/data").rglob("*")}
    write(tmp_path / "root/data", formats(seed=1)[kind][0])
    for path, time in times.items():
        os.utime(path, ns=(time, time))
    new, _ = made(rewrite=False)
    assert new.version != old.version and rows(new) != before
    assert new.fingerprint != old.fingerprint or kind == "ImageFolder"  # There, no name, size or label changed.


@pytest.mark.parametrize("change", ["overwritten", "truncated", "removed", "replaced", "fifo"])
def test_a_file_that_changes_under_a_reader_is_an_error(made, change):
    source, first = made()
    source.read(0)
    data, later = first.read_bytes(), first.stat().st_mtime + 1
    if change in ("removed", "replaced", "fifo"):
        first.unlink()
    if change == "fifo":
        os.mkfifo(first)
    elif change != "removed":
        first.write_bytes(b"" if change == "truncated" else data[::-1])
        os.utime(first, (later, later))
    for reader in (source, pickle.loads(pickle.dumps(source))):
        with pytest.raises(DatasetChanged, match=first.name):
            reader.read_columns(np.array([0])) or reader.read(0)


def test_a_damaged_index_is_rebuilt(made, context):
    source, _ = made()
    expected = rows(source)
    for damage in (lambda data: b"", lambda data: data[:-9], lambda data: bytes([data[0] ^ 1]) + data[1:]):
        for path in context.state_dir.rglob("*.index"):
            data, status = damage(path.read_bytes()), path.stat()
            path.unlink()
            path.write_bytes(data)
            os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
        assert rows(made(rewrite=False)[0]) == expected


def test_a_request_reads_inside_its_root_and_nowhere_else(made, request_context, tmp_path):
    assert rows(made(context=request_context)[0]) == rows(made()[0])
    for folder in ("secret", "root/../secret"):
        with pytest.raises(AccessDenied):
            made(folder, context=request_context)
    (tmp_path / "root/link").symlink_to(tmp_path / "secret")
    with pytest.raises(AccessDenied):
        made("root/link", context=request_context, rewrite=False)


def test_a_request_cannot_leave_by_a_link_made_before_or_after_indexing(made, request_context, tmp_path, kind):
    source, first = made(context=request_context)
    outside = tmp_path / "outside"
    first.rename(outside)  # Same size and time, so only the check of the path can tell.
    first.symlink_to(outside)
    if kind not in ("Cifar10", "Cifar100", "Mnist", "Parquet", "Csv"):  # These read only their index.
        with pytest.raises(AccessDenied):
            source.read(0)
    with pytest.raises(AccessDenied):
        made(context=request_context, rewrite=False)


def test_a_fifo_in_place_of_a_file_is_an_error_and_no_hang(made):
    _, first = made()
    first.unlink()
    os.mkfifo(first)
    with pytest.raises(DataServiceError, match=first.name):
        made(rewrite=False)[0].read(0)
