import json
import pickle
import shutil
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from dataservice.config.context import Bound
from dataservice.config.specs import Component
from dataservice.sources.base import Source
from dataservice_client.errors import AccessDenied, ConfigError, DecodeError

LIST = "img/街 1.png\tgt/街 1.txt\nimg/2.png\tgt/2.txt\n"
TRUTH = "1,2,21,2,21,12,1,12,$5,000\n30,20,30,4,38,4,38,20,###\n2,20,20,20,20,28,2,28,007\n"
REGIONS = [
    {"transcription": "a, b", "points": [[1, 2], [9, 2], [9, 8]]},
    {"transcription": "###", "points": [[0, 0]] * 4},
]


@pytest.fixture
def build(context, tmp_path):
    for folder in ("img", "gt"):
        (tmp_path / folder).mkdir()
    for name in ("街 1", "2"):
        Image.new("RGB", (40, 30), (200, 100, 0)).save(tmp_path / f"img/{name}.png")

    def build(kind, files, context=context, **args):
        for name, text in files.items():
            (tmp_path / name).write_bytes(text.encode())
        return pickle.loads(pickle.dumps(Source.build(Bound(Component(type=kind, args=args), context))))

    return build


@pytest.fixture
def icdar(build):
    def icdar(listed=LIST, truth=TRUTH, **args):
        files = {"list.txt": listed, "gt/街 1.txt": truth, "gt/2.txt": ""}
        return build("ICDAR2015Dataset", files, data_path="list.txt", **args)

    return icdar


@pytest.fixture
def simple(build):
    return lambda text, **args: build("SimpleDataSet", {"labels.txt": text}, label_file_list=["labels.txt"], **args)


def fields(source):
    return [{name: value for name, value in sample.items() if name != "img"} for sample in source]


def test_icdar_gives_dbnets_sample(icdar, tmp_path):
    source = icdar()
    assert source[0]["img"][0, 0].tolist() == [200, 100, 0]
    assert fields(source)[0] == {
        "img_path": str(tmp_path / "img/街 1.png"),
        "img_name": "街 1",
        "shape": [30, 40],
        "text_polys": [
            [[1, 2], [21, 2], [21, 12], [1, 12]],
            [[30, 4], [38, 4], [38, 20], [30, 20]],
            [[2, 20], [20, 20], [20, 28], [2, 28]],
        ],
        "texts": ["$5,000", "###", "007"],
        "ignore_tags": [False, True, False],
    }
    assert source[1]["text_polys"] == []


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: "\ufeff" + text.replace("\n", " \r\n\r\n"),
        lambda text: text.replace("\t", " ").replace("/", "\\"),
        lambda text: text.replace("\t", ",").replace(",2,", ", 2, "),
        lambda text: text.replace("\t", ";").replace(",", ";").replace("5;000", "5,000"),
        lambda text: text.replace(",", "\t").replace("5\t000", "5,000").rstrip(),
    ],
)
def test_icdar_files_read_the_same_however_they_were_saved(icdar, saved):
    clean = fields(icdar())
    assert fields(icdar(saved(LIST), saved(TRUTH))) == clean


def test_a_spreadsheets_empty_rows_are_no_boxes(icdar):
    assert len(icdar(truth=TRUTH + ",,,,,,,,\n")[0]["texts"]) == 3


def test_diamonds_flat_boxes_and_boxes_without_text_keep_their_place(icdar):
    sample = icdar(truth="10,0,0,10,10,20,20,10,diamond\n1,1,2,2,3,3,4,4,flat\n0,0,9,0,9,9,0,9\n")[0]
    assert sample["text_polys"][0] == [[10, 0], [20, 10], [10, 20], [0, 10]]
    assert (sample["texts"], sample["ignore_tags"]) == (["diamond", "flat", ""], [False, True, False])


@pytest.mark.parametrize(
    ("files", "where"),
    [
        ({"listed": LIST + "img/2.png\n"}, "list.txt, line 3: expected"),
        ({"listed": "image\ttruth\n" + LIST}, "list.txt, line 1: there is no file"),
        ({"truth": TRUTH + "1,2,3,4,text\n"}, "1.txt, line 4: expected"),
        ({"truth": "nan,2,3,4,5,6,7,8,text\n"}, "1.txt, line 1: expected"),
        ({"truth": "1,2,3,4,5,6,7,8,###,\n"}, "1.txt, line 1: the text is"),
        ({"truth": "1,2,3,4,5,6,7,8,Latin,###\n"}, "1.txt, line 1: the text is"),
    ],
)
def test_a_wrong_icdar_line_is_named(icdar, files, where):
    with pytest.raises(ConfigError, match=where):
        icdar(**files)


def test_an_edited_box_changes_the_data_and_a_move_does_not(icdar, context, tmp_path, tmp_path_factory):
    first = icdar()
    moved = shutil.copytree(tmp_path, tmp_path_factory.mktemp("moved") / "copy")
    assert icdar(context=replace(context, base=moved)).fingerprint == first.fingerprint
    edited = icdar(truth=TRUTH.replace("007", "008"))
    assert edited.fingerprint != first.fingerprint and edited.version != first.version
    assert edited[0]["texts"][2] == "008"


def test_image_modes(icdar):
    assert icdar(img_mode="BRG")[0]["img"][0, 0].tolist() == [0, 100, 200]
    assert icdar(img_mode="GRAY")[0]["img"].shape == (30, 40)


def test_exif_orientation_is_left_alone(icdar, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (40, 30)).save(tmp_path / "img/2.jpg", exif=exif)
    sample = icdar(LIST.replace("2.png", "2.jpg"))[1]
    assert [*sample["img"].shape[:2]] == sample["shape"] == [30, 40]


def test_fields_are_dropped_before_the_images_own_transforms(icdar):
    defaults = icdar(pre_processes=["MakeShrinkMap"], transforms=["ToTensor"], filter_keys=["texts"]).defaults()
    assert [bound.component.type for bound in defaults["transforms"]] == ["MakeShrinkMap", "DropFields", "ToTensor"]


def test_a_request_cannot_list_files_outside_its_roots(icdar, context, tmp_path, tmp_path_factory):
    outside = tmp_path_factory.mktemp("outside") / "gt.txt"
    outside.write_text(TRUTH)
    with pytest.raises(AccessDenied):
        icdar(f"img/2.png\t{outside}\n", context=replace(context, trusted=False, roots=(str(tmp_path),)))


def test_the_public_icdar_files_give_dbnets_polygons(build, real_data):
    names = sorted(path.stem for path in (real_data / "icdar2015/train/img").iterdir())
    listed = "".join(f"img/{name}.jpg\tgt/gt_{name}.txt\n" for name in names)
    root = str(real_data / "icdar2015/train")
    samples = fields(build("ICDAR2015Dataset", {"list.txt": listed}, data_path=["list.txt"], root=root))
    for name, sample in zip(names, samples, strict=True):
        expected = np.load(real_data.parent / f"reference/dbnet/{name}.npz")
        differing = np.flatnonzero((expected["polygons"] != sample["text_polys"]).any(axis=(1, 2))).tolist()
        assert differing == ([11] if name == "img_3" else [])  # DBNet takes one corner of that box twice.
        assert sample["ignore_tags"] == expected["ignore"].tolist()
    assert "36,000,000" in samples[names.index("img_39")]["texts"]


def test_recognition_labels_stay_text(simple):
    source = simple("\ufeffimg\\2.png\t[06]\r\n\r\nimg/街 1.png 007 \r\nimg/2.png,a, b\nimg/2.png\t\nimg/3.png\tx")
    assert [source[row]["label"] for row in range(4)] == ["[06]", "007", "a, b", ""]
    with pytest.raises(DecodeError, match=r"3\.png"):
        source[4]


def test_detection_labels_become_regions(simple):
    sample = simple(f"img/2.png\t{json.dumps(REGIONS)}\n")[0]
    assert sample["text_polys"] == [region["points"] for region in REGIONS]
    assert (sample["texts"], sample["ignore_tags"], sample["shape"]) == (["a, b", "###"], [False, True], [30, 40])


def test_classification_labels_become_numbers(simple):
    source = simple("img/2.png\t180\nimg/2.png\t0\n", label_list=["0", "180"])
    assert [sample["label"] for sample in source] == source.labels().tolist() == [1, 0]


def test_ratio_list_keeps_a_seeded_share_of_each_file_in_order(build):
    files = {name: "".join(f"img/2.png\t{name}{row:02}\n" for row in range(20)) for name in "ab"}

    def labels(**args):
        return [sample["label"] for sample in build("SimpleDataSet", files, label_file_list=["a", "b"], **args)]

    kept = labels(ratio_list=[0.25, 1])
    assert [label[0] for label in kept] == ["a"] * 5 + ["b"] * 20
    assert kept == sorted(set(kept)) == labels(ratio_list=[0.25, 1]) != labels(ratio_list=[0.25, 1], seed=1)
    with pytest.raises(ConfigError, match="1 numbers for 2"):
        labels(ratio_list=[0.5])


@pytest.mark.parametrize(
    ("text", "args", "cause"),
    [
        ("image\tlabel\nimg/2.png\tx", {}, "line 1: expected an image"),
        ("img/2.png\tx\nimg/2.png", {}, "line 2: expected an image"),
        ("img/2.png\t\tx", {}, "line 1: the label is empty"),
        ('["img/2.png", "img/3.png"]\tx', {}, "line 1: a choice of images"),
        ('img/2.png\t[]\nimg/2.png\t[{"points": []}]', {}, "line 2: label.0.transcription"),
        ("img/2.png\t90", {"label_list": ["0", "180"]}, "line 1: unknown label '90'"),
        ("img/2.png\tx", {"data_dir": "elsewhere"}, "check data_dir"),
        ("\n", {}, "no sample"),
    ],
)
def test_a_wrong_label_file_is_refused(simple, text, args, cause):
    with pytest.raises(ConfigError, match=cause):
        simple(text, **args)


def test_the_public_paddleocr_lists_are_read_whole(build, real_data):
    def opened(folder, name):
        return build(
            "SimpleDataSet", {}, data_dir=str(real_data / folder), label_file_list=str(real_data / folder / name)
        )

    words = opened("paddleocr-rec", "rec_gt_train.txt")
    assert (len(words), words[0]["label"], words[1]["label"]) == (4468, "GenaxisTheatre", "[06]")
    scenes = opened("paddleocr-det", "train_icdar2015_label.txt")
    sample = scenes[next(row for row in range(1000) if scenes.locate(row).endswith("/img_1.jpg"))]
    assert (len(scenes), len(sample["texts"]), sum(sample["ignore_tags"]), sample["shape"]) == (1000, 7, 3, [720, 1280])
