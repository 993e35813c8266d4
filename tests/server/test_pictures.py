import json
import os

import httpx
import numpy as np
import pytest
from PIL import Image

from dataservice.server.pictures import Legend, draw, image_of
from dataservice.server.replies import Picture
from dataservice.server.unbatching import row_of
from dataservice.transforms.collate import DefaultCollate, ICDARCollectFN, PadCollate
from tests.batches import TO_FLOAT, copy_user_code, user, write_photos
from tests.servers import Server
from tests.texts import problems, write_tokenizer

LEGEND = Legend(64, ["cat", "dog", "bird"])
BLACK = np.zeros((32, 32, 3), np.uint8)


def pixels(picture):
    return np.asarray(image_of(Picture(**dict(picture)))).astype(int)


def inked(view):
    """The box around all that is not black in the first picture, in the sample's own pixels."""
    rows, columns = np.nonzero(pixels(view.pictures[0]).max(axis=2) > 70)
    return [round(value / 2) for value in (columns.min(), rows.min(), columns.max(), rows.max())]


def mask():
    plane = np.zeros((32, 32), np.uint8)
    plane[8:20, 4:12] = 1
    return plane


@pytest.mark.parametrize(
    "annotation",
    [
        {"boxes": np.array([[4, 8, 12, 20]], np.float32)},
        {"polygons": [np.array([[4, 8], [12, 8], [12, 20]])]},
        {"text_polys": [[[4, 8], [12, 8], [12, 20], [4, 20]]], "ignore_tags": [True]},
        {"mask": mask()},
        {"masks": np.stack([mask() * 0, mask()])},
    ],
    ids=lambda annotation: next(iter(annotation)),
)
@pytest.mark.parametrize("collate", [DefaultCollate(), ICDARCollectFN()], ids=["stacked", "listed"])
def test_annotations_are_drawn_where_they_lie(annotation, collate):
    if isinstance(collate, DefaultCollate):
        annotation = {name: np.array(value) for name, value in annotation.items()}
    view = draw(row_of(collate([{"image": BLACK, **annotation}] * 2), 1, 2), LEGEND)
    assert inked(view) == pytest.approx([4, 8, 12, 20], abs=1)
    assert len(view.pictures) == 1


def test_padding_is_no_object():
    one = {"image": BLACK, "boxes": np.array([[4.0, 8, 12, 20]]), "labels": np.array([2])}
    three = {"image": BLACK, "boxes": np.ones((3, 4)), "labels": np.array([0, 1, 0])}
    views = [draw(row_of(PadCollate()([one, three]), row, 2), LEGEND) for row in (0, 1)]
    assert [view.label for view in views] == ["bird", "2× cat, dog"]
    assert inked(views[0]) == pytest.approx([4, 8, 12, 20], abs=1)


@pytest.mark.parametrize("size", [1, 2, 3])
@pytest.mark.parametrize("collate", [DefaultCollate(), list, lambda samples: tuple(zip(*samples, strict=True))])
def test_a_users_pairs_come_apart_however_they_were_collated(size, collate):
    batch = collate([(np.full((3, 16, 16), row / 2, np.float32), row) for row in range(size)])
    views = [draw(row_of(batch, row, size), LEGEND) for row in range(size)]
    assert [view.label for view in views] == ["cat", "dog", "bird"][:size]
    assert [pixels(view.pictures[0]).mean() for view in views] == pytest.approx([0, 128, 255][:size], abs=2)


def test_maps_get_pictures_of_their_own_and_soft_labels_their_weights():
    sample = {"shrink_map": mask().astype(np.float32), "img": BLACK, "label": np.array([0.3, 0.05, 0.65])}
    view = draw(sample, LEGEND)
    assert [picture.name for picture in view.pictures] == ["img", "shrink_map"]
    assert pixels(view.pictures[1])[[2, 28], [2, 16], 0] == pytest.approx([0, 255], abs=8)
    assert view.label == "bird 0.65 + cat 0.30"


def test_odd_values_are_told_rather_than_fatal():
    image = np.linspace(-2, 2, 3 * 16 * 16).reshape(3, 16, 16)
    image[1, 0, 0] = np.nan
    view = draw({"image": image, "boxes": "none", "polygons": 7, "label": 99, "masks": np.zeros(3)}, LEGEND)
    assert view.pictures[0].about == "float64 3×16×16, stretched from -2 to 2, with NaN or infinity"
    assert (view.label, [text.name for text in view.texts]) == ("99", ["boxes", "polygons", "masks"])


@pytest.fixture(scope="module")
def gallery(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gallery")
    copy_user_code(folder)
    write_photos(folder / "photos", 12)
    odd = folder / "odd" / os.fsdecode(b"caf\xe9")
    odd.mkdir(parents=True)
    Image.new("RGB", (9, 9)).save(odd / os.fsdecode(b"a\xff.png"))
    (odd / os.fsdecode(b"b\xff.png")).write_text("not a picture")
    (folder / "problems.jsonl").write_text("".join(json.dumps(row) + "\n" for row in problems(6)))
    tokenizer = write_tokenizer(folder / "tokenizer")
    tokenize = {"type": "Tokenize", "args": {"tokenizer": tokenizer, "prompt": "{question}", "completion": "{answer}"}}
    resize = {"type": "Resize", "args": {"size": [64, 64]}}
    datasets = {
        **{name: {"type": "ImageFolder", "args": {"root": name}} for name in ("photos", "odd")},
        "problems": {"type": "Jsonl", "args": {"path": "problems.jsonl"}},
        "endless": user("Counting", length=10**12),
        "counting": user("Counting", length=9),
    }
    loaders = {
        "floats": {"dataset": "photos", "batch_size": 3, "shuffle": True, "transforms": [resize, *TO_FLOAT]},
        "padded": {"dataset": "problems", "batch_size": 3, "transforms": [tokenize], "collate_fn": "PadCollate"},
        "packed": {"dataset": "problems", "transforms": [tokenize], "pack": {"length": 256}},
    }
    with Server(folder, {"datasets": datasets, "loaders": loaders}) as running:
        yield running


def test_the_pictures_are_the_ranks_batch_with_normalize_undone(gallery):
    shown = gallery.get("/loaders/floats/pictures/1?epoch=3&rank=1&world_size=2&side=64&start=1")
    resize = {"type": "Resize", "args": {"size": [64, 64]}}
    with gallery.client("floats", rank=1, world_size=2, transforms=[resize]) as loader:
        loader.set_epoch(3)
        *_, batch = loader
    assert (shown["steps"], shown["size"]) == (2, 3)
    assert [row["index"] for row in shown["rows"]] == loader.info.indices[1:].tolist()
    for row, image, label in zip(shown["rows"], batch["image"][1:], batch["label"][1:], strict=True):
        (picture,) = row["result"]["pictures"]
        assert picture["about"] == "float32 3×64×64, Normalize undone"
        assert np.abs(pixels(picture) - image).mean() < 3
        assert row["result"]["label"] == row["original"]["label"] == f"class{label}"
        with Image.open(row["file"]) as file:
            assert row["original"]["pictures"][0]["about"] == f"uint8 {file.height}×{file.width}×3"


def texts(view):
    return {text["name"]: text["text"] for text in view["texts"]}


def test_tokens_are_decoded_without_their_padding_and_labels_show_what_is_learned(gallery):
    rows = gallery.get("/loaders/padded/pictures/0")["rows"]
    for row, problem in zip(rows, problems(3), strict=True):
        assert texts(row["original"]) == problem
        assert texts(row["result"])["input_ids"] == f"<s>{problem['question']}{problem['answer']}</s>"
        assert texts(row["result"])["labels"] == f"{problem['answer']}</s>"
    (packed,) = gallery.get("/loaders/packed/pictures/0")["rows"]
    assert packed["original"] is None
    assert texts(packed["result"])["input_ids"].count("</s>") > 1


def test_a_dataset_is_shown_by_itself_whatever_its_sizes_or_kind(gallery):
    shown = gallery.get("/loaders/photos/pictures/2?limit=5")
    assert (shown["steps"], [(row["index"], row["result"]) for row in shown["rows"]]) == (3, [(10, None), (11, None)])
    rows = gallery.get("/loaders/counting/pictures/1?limit=4")["rows"]
    assert [texts(row["result"])["0"] for row in rows] == ["4", "5", "6", "7"]
    for path, status in (("photos/pictures/3?limit=5", 404), ("floats/pictures/0?limit=65", 422)):
        assert gallery.request("GET", f"/loaders/{path}").status_code == status


def test_abandoned_requests_do_not_hold_up_later_ones(gallery):
    for _ in range(3):
        with pytest.raises(httpx.ReadTimeout):
            httpx.get(f"{gallery.url}/loaders/endless/pictures/{10**10}?batch_size=2", timeout=0.3)
    assert gallery.get("/loaders/floats/pictures/0")["size"] == 3


def test_names_that_are_not_unicode_are_escaped(gallery):
    shown = gallery.get("/loaders/odd/pictures/0")
    assert [row["original"]["label"] for row in shown["rows"]] == gallery.get("/datasets/odd")["classes"]
    assert [failure["index"] for failure in shown["skipped"]] == [1]
    assert gallery.request("GET", "/loaders/odd/batches/1").status_code == 422
    assert gallery.get("/status")["failures"][0]["file"].endswith(r"b\udcff.png")
