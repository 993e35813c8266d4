import datetime
import gzip
import io
import pickle
import tarfile

import numpy as np
import pyarrow
import pytest

from dataservice_client.errors import ConfigError, DecodeError
from tests.sources.making import build, megatron, npy, parquet, png, rows, shard, tar, write

VALUES = np.arange(60).reshape(5, 3, 4)


@pytest.fixture
def made(context, tmp_path):
    def make(kind, files, **args):
        write(tmp_path, files)
        return build(context, kind, **(args if {"fields", "root"} & set(args) else {"path": next(iter(files)), **args}))

    return make


@pytest.mark.parametrize("array", [VALUES.astype(">f4"), np.asfortranarray(VALUES), VALUES > 9, VALUES[:, 0, 0]])
def test_arrays_come_contiguous_and_in_native_order(made, array):
    batch = made("Arrays", {"x.npy": npy(array)}, fields={"x": "x.npy"}).read_columns(np.array([4, 0]))["x"]
    assert np.array_equal(batch, array[[4, 0]]) and batch.flags.c_contiguous and batch.dtype.isnative


@pytest.mark.parametrize("parts", [3, 40])
def test_a_field_may_lie_in_several_files(made, parts):
    whole = np.arange(150).reshape(-1, 5)
    files = {f"{at:02}.npy": npy(part) for at, part in enumerate(np.array_split(whole, parts))}
    order = np.random.default_rng(0).permutation(30)
    assert np.array_equal(made("Arrays", files, fields={"x": "*.npy"}).read_columns(order)["x"], whole[order])


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (npy(np.array([{}] * 5)), "never pickled"),
        (npy(VALUES)[:-1], "cut short"),
        (npy(VALUES[:4]), "same number of rows"),
        (npy(np.float32(1)), "first axis"),
        (b"PK\x03\x04 an npz", r"not a \.npy"),
    ],
)
def test_a_wrong_array_is_refused(made, data, message):
    with pytest.raises(ConfigError, match=message):
        made("Arrays", {"x.npy": npy(VALUES), "y.npy": data}, fields={"x": "x.npy", "y": "y.npy"})


def test_token_files_of_every_kind_give_the_same_rows(made):
    tokens = np.arange(70_000, 70_050, dtype="<u4")
    head = np.array([20240801, 7, 50] + [0] * 253, "<i4").tobytes()
    data, index = megatron([tokens[:7], tokens[7:]], "<i4", 4)
    expected = [{"tokens": tokens[start : start + 9].tolist()} for start in range(0, 42, 8)]
    for files, args in [
        ({"a.npy": npy(tokens)}, {}),
        ({"b.bin": tokens.tobytes()}, {"dtype": "uint32"}),
        ({"c.bin": head + tokens.tobytes()}, {}),
        ({"d.idx": index, "d.bin": data}, {}),
    ]:
        assert rows(made("Tokens", files, sequence_length=9, stride=8, **args)) == expected
    documents = made("Tokens", {"d.bin": data})
    assert documents.lengths().tolist() == [7, 43] and documents[1]["tokens"].tolist() == tokens[7:].tolist()


def test_tokens_that_would_be_misread_are_refused(made):
    data, index = megatron([np.arange(100)])
    with pytest.raises(ConfigError, match="wider than uint16"):
        made("Tokens", {"a.bin": np.arange(100, dtype="<u4").tobytes()}, sequence_length=4)
    with pytest.raises(ConfigError, match="describes 200 bytes"):
        made("Tokens", {"b.bin": data[:-2], "b.idx": index}, sequence_length=4)
    with pytest.raises(ConfigError, match="has 100 tokens"):
        made("Tokens", {"c.bin": data}, sequence_length=101)


def test_cifar_planes_become_channels_and_a_gap_in_the_batches_is_an_error(made):
    record = bytes([3, 42]) + bytes([1] * 1024 + [2] * 1024 + [3] * 1024)
    fine, coarse = (
        made("Cifar100", {"cifar-100-binary/train.bin": record}, root=".", coarse=c)[0] for c in (False, True)
    )
    assert (fine["label"], coarse["label"], fine["image"][5, 7].tolist()) == (42, 3, [1, 2, 3])
    with pytest.raises(ConfigError, match=r"data_batch_2\.bin is missing"):
        made("Cifar10", {f"data_batch_{number}.bin": b"\0" + record[2:] for number in (1, 3)}, root=".")


def test_parquet_values_of_every_type_survive_any_cut_into_files_and_row_groups(made):
    columns = {
        "n": pyarrow.array([1, None, 3], "int16"),
        "text": pyarrow.array(["007", None, "猫"]).dictionary_encode(),
        "raw": [b"\0", b"", b"x"],
        "ids": [[1, 2], [], [3]],
        "pair": pyarrow.array([[0.5, 1], [2, 3], [4, 5]], pyarrow.list_(pyarrow.float32(), 2)),
        "chat": [[{"role": "user", "sound": b"\1"}], [], None],
        "day": [datetime.date(2024, 1, day) for day in (1, 2, 3)],
        "flag": [True, None, False],
    }
    table = pyarrow.table(columns)
    source = made("Parquet", {"0.pq": parquet(table[:2], row_group_size=1), "1.pq": parquet(table[2:])}, path="*.pq")
    assert rows(source) == [{**row, "day": str(row["day"])} for row in table.to_pylist()]
    assert source.lengths("ids").tolist() == [2, 0, 1] and source.read_columns(np.arange(3)) is None
    pairs = made("Parquet", {"0.pq": parquet(table)}, columns=["pair"]).read_columns(np.array([2, 0]))["pair"]
    assert pairs.tolist() == [[4, 5], [0.5, 1]] and pairs.dtype == np.float32


def test_a_hugging_face_image_is_embedded_or_a_path_and_its_classes_are_named(made):
    images = [{"bytes": png(1), "path": "x.png"}, {"bytes": None, "path": "b.png"}, None]
    features = '{"info": {"features": {"label": {"names": ["cat", "dog"]}}}}'
    table = pyarrow.table({"label": [1, 0, 0], "img": images}, metadata={"huggingface": features})
    source = made("Parquet", {"t.parquet": parquet(table), "b.png": png(2)})
    assert [source[row]["image"][0, 0, 0] for row in (0, 1)] == [1, 2] and source.classes == ["cat", "dog"]
    with pytest.raises(DecodeError, match="no image"):
        source.read(2)


def test_parquet_files_must_have_the_same_columns(made):
    with pytest.raises(ConfigError, match="'b'"):
        made("Parquet", {"0.pq": parquet({"a": [1]}), "1.pq": parquet({"a": [1], "b": [1]})}, path="*.pq")


def test_tar_members_decode_by_extension_and_a_pickle_stays_bytes(made):
    key = "./folder.v2/" + "long" * 40
    members = {
        f"{key}.JPG": png(1),
        "folder.v2/._litter.jpg": b"",
        f"{key}.cls": b"3\n",
        f"{key}.json": b'{"a": 1}',
        f"{key}.txt.gz": gzip.compress("猫".encode()),
        f"{key}.npy": npy(VALUES[0, 0]),
        f"{key}.pyd": pickle.dumps([1]),
    }
    expected = {"image": 1, "label": 3, "json": {"a": 1}, "txt.gz": "猫", "npy": [0, 1, 2, 3], "pyd": pickle.dumps([1])}
    for mode, form in (("w", tarfile.GNU_FORMAT), ("w:xz", tarfile.PAX_FORMAT)):
        assert rows(made("WebDataset", {"0.tar": tar(members, mode, format=form)})) == [expected]
    chosen = made("WebDataset", {"0.tar": tar(members)}, columns=["cls", "__key__"])
    assert rows(chosen) == [{"label": 3, "__key__": key[2:]}]
    with pytest.raises(DecodeError, match="never pickled"):
        made("WebDataset", {"0.tar": tar({"a.npy": npy(np.array([{}]))})}).read(0)


def test_unsorted_joined_and_hard_linked_members_all_arrive(made):
    linked = io.BytesIO()
    with tarfile.open(fileobj=linked, mode="w") as archive:
        link = tarfile.TarInfo("c.png")
        link.type, link.linkname = tarfile.LNKTYPE, "b.png"
        archive.addfile(link)
    data = tar({"a.png": png(1), "b.png": png(2), "b.cls": b"1", "a.cls": b"0", "c.cls": b"2"}) + linked.getvalue()
    assert [tuple(row.values()) for row in rows(made("WebDataset", {"0.tar": data}))] == [(1, 0), (2, 1), (2, 2)]


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("end", [0, 100, 512, 600, 2048, 2100, 4096])
def test_a_shard_cut_anywhere_is_an_error_and_never_a_shorter_dataset(made, end, pack):
    with pytest.raises(ConfigError, match=r"0\.tar"):
        made("WebDataset", {"0.tar": pack(shard([1, 2, 3])[:end])})


def test_a_damaged_header_in_the_middle_of_a_shard_is_an_error(made):
    data = bytearray(shard([1, 2, 3]))
    data[2048] ^= 1
    with pytest.raises(ConfigError, match="byte 2048"):
        made("WebDataset", {"0.tar": bytes(data)})
