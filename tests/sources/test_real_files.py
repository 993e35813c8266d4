"""Public data sets, against readings taken with other libraries."""

import json
from dataclasses import replace

import numpy as np
import pytest

from tests.sources.making import build


@pytest.fixture
def real(context, real_data):
    return lambda kind, **args: build(replace(context, base=real_data), kind, **args)


def whole(source):
    return source.read_columns(np.arange(len(source)))


def test_image_folders(real):
    ants_and_bees = real("ImageFolder", root="imagefolder-hymenoptera/train")
    assert np.bincount(ants_and_bees.labels()).tolist() == [8, 6]
    assert all(ants_and_bees[index]["image"].shape[2] == 3 for index in range(14))
    assert np.bincount(real("ImageFolder", root="cifar10-images/train").labels()).tolist() == [300] * 10
    assert [len(real("ImageFolder", root=root)) for root in ("other-formats", "pngsuite")] == [25, 161]
    assert real("ImageFolder", root="exif-orientation")[6]["image"].shape == (1800, 1200, 3)


def test_recognition_lists_keep_their_digits_as_text(real):
    source = real("ListFile", path=["paddleocr-rec/rec_gt_train.txt", "paddleocr-rec/rec_gt_test.txt"])
    assert len(source) == 4468 + 2077 and [source[at]["label"] for at in (0, 1, 4468)] == [
        "GenaxisTheatre",
        "[06]",
        "JOINT",
    ]
    assert sum(label.isdigit() for label in source.labels()) == 96 + 19


def test_cifar_and_mnist(real):
    batch = whole(real("Cifar10", root="cifar10-layout", train=False))
    assert batch["image"].sum() == 15840530 and np.bincount(batch["label"]).tolist() == [2, 8, 8, 3, 10, 10, 3, 6, 9, 1]
    assert whole(real("Cifar10", root="cifar10-layout"))["image"].sum() == 61759360
    batch = whole(real("Mnist", root="mnist", train=False))
    assert batch["image"].sum((0, 1, 2)).tolist() == [264923200] * 3 and batch["label"][:4].tolist() == [7, 2, 1, 0]


def test_arrays(real, real_data):
    assert np.array_equal(
        whole(real("Arrays", fields={"x": "npy/lfw_subset.npy"}))["x"], np.load(real_data / "npy/lfw_subset.npy")
    )


def test_parquet_and_json_lines(real):
    faces, sums = real("Parquet", path="parquet-images"), real("Jsonl", path="jsonl-gsm8k/test.jsonl")
    assert (len(faces), faces[159]["image"].shape) == (160, (256, 256, 3))
    assert len(sums) == 1319 and sums[0]["question"].startswith("Janet’s ducks")


def test_webdataset(real):
    digits = real("WebDataset", path="webdataset/sample.tgz")
    assert (len(digits), digits[0]["label"], digits[89]["image"].shape) == (90, 0, (28, 28, 3))
    assert len(real("WebDataset", path="webdataset/{mpdata,tendata}.tar")) == 200
    assert real("WebDataset", path="webdataset/compressed.tar")[1] == {"txt.gz": "world\n"}


def test_megatron(real):
    prefix = "megatron/meg-gpt2-openwebtext_text_document"
    documents, cut = real("Tokens", path=prefix), whole(real("Tokens", path=prefix, sequence_length=1024))["tokens"]
    assert documents.lengths()[:3].tolist() == [1411, 918, 1046] and documents.lengths().sum() == 1361845
    assert (cut.shape, cut.max(), cut[0, :4].tolist()) == ((1329, 1024), 4999, [32, 2153, 4994, 802])
    assert np.array_equal(documents[1]["tokens"], cut.reshape(-1)[1411 : 1411 + 918])


def test_coco(real, real_data):
    path = real_data / "coco-tiny/annotations/instances_val2017.json"
    source = real("Coco", annotations=str(path), root="coco-tiny/val2017")
    samples = {sample["image_id"]: sample for sample in map(source.read, range(len(source)))}
    counts = [len(sample["boxes"]) for sample in samples.values()]
    assert (len(counts), sum(counts), counts.count(0), source.classes[1]) == (50, 382, 2, "person")
    first = json.loads(path.read_text())["annotations"][0]
    left, top, width, height = first["bbox"]
    assert np.allclose(samples[first["image_id"]]["boxes"][0], [left, top, left + width, top + height])
    dense = real("Coco", annotations=str(path), root="coco-tiny/val2017", labels="contiguous", crowds=False)
    assert len(dense.classes) == 80 and sum(len(dense.read(at)["labels"]) for at in range(50)) == 377
