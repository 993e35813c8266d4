import os
import shutil

import numpy as np
import pytest
from PIL import Image

from dataservice.sources import stat_loop
from dataservice.sources.demo import Demo
from dataservice_client.errors import AccessDenied, ConfigError, DecodeError
from tests.sources.making import build, png, write


def folder(context, names, root="d", **args):
    write(context.base / root, dict.fromkeys(names, png(1)))
    return build(context, "ImageFolder", root=root, **args)


def entries(source, context, root="d"):
    return [(os.path.relpath(source.locate(at), context.base / root), source[at]["label"]) for at in range(len(source))]


def test_files_and_classes_are_in_torchvisions_order(context):
    expected = [
        ("B/1.png", 0),
        ("a/10.png", 1),
        ("a/9.PNG", 1),
        ("a/Z.jpg", 1),
        ("a/z.jpeg", 1),
        ("a/s/2.png", 1),
        ("a/s-t/1.png", 1),
        ("a/s/deep/1.png", 1),
        ("a b/猫 (2).webp", 2),
    ]
    source = folder(context, [name for name, _ in reversed(expected)])
    assert entries(source, context) == expected and source.classes == ["B", "a", "a b"]


def test_hidden_files_and_folders_are_neither_samples_nor_classes(context):
    litter = [".DS_Store", "a/._1.png", ".ipynb_checkpoints/1.png", "a/.ipynb_checkpoints/1.png", "__MACOSX/a/1.png"]
    source = folder(context, [*litter, "a/1.png", "a/notes.txt", "cover.png"])
    assert entries(source, context) == [("a/1.png", 0)] and source.classes == ["a"]


def test_a_flat_folder_is_one_class_and_a_mostly_flat_one_must_say_which_it_is(context):
    assert entries(folder(context, ["2.png", "1.png"]), context) == [("1.png", 0), ("2.png", 0)]
    with pytest.raises(ConfigError, match="2 images directly and 1 in sub-folders"):
        folder(context, ["more/3.png"])
    assert [len(folder(context, [], flat=flat)) for flat in (True, False)] == [3, 1]


@pytest.mark.parametrize("classes", ["train", ["ant", "bee", "cat"]])
def test_a_missing_class_shifts_no_label(context, classes):
    folder(context, ["ant/1.png", "bee/1.png", "cat/1.png", ".git/1.png"], "train")
    assert folder(context, ["ant/1.png", "cat/1.png"], classes=classes).labels().tolist() == [0, 2]
    with pytest.raises(ConfigError, match="'dog', which is not in classes"):
        folder(context, ["dog/1.png"], classes=classes)


def test_an_added_removed_or_relabelled_file_changes_both_identities(context, tmp_path):
    seen = [folder(context, ["a/1.png", "a/2.png", "b/3.png"]), folder(context, ["b/4.png"])]
    (tmp_path / "d/a/2.png").rename(tmp_path / "d/b/2.png")
    seen.append(folder(context, []))
    (tmp_path / "d/b/4.png").unlink()
    seen.append(folder(context, []))
    assert len({source.version for source in seen}) == len({source.fingerprint for source in seen}) == 4


def test_links_are_followed_but_not_in_circles_and_a_broken_one_is_a_bad_sample(context, tmp_path):
    write(tmp_path, {"d/a/1.png": png(1), "other/2.png": png(2)})
    for name, target in {
        "d/b": "other",
        "d/a/up": "d",
        "d/a/gone.png": "nothing",
        "d/a/self.png": "d/a/self.png",
    }.items():
        (tmp_path / name).symlink_to(tmp_path / target)
    source = build(context, "ImageFolder", root="d")
    assert len(source) == 4 and source[3]["image"][0, 0, 0] == 2
    with pytest.raises(DecodeError, match=r"gone\.png does not exist"):
        source.read(1)


def test_a_request_may_not_take_classes_or_a_linked_folder_from_outside(request_context, tmp_path):
    write(tmp_path, {"secret/a/1.png": png(1)})
    with pytest.raises(AccessDenied):
        folder(request_context, ["a/1.png"], "root/d", classes="secret")
    source = folder(request_context, [], "root/d")
    shutil.rmtree(tmp_path / "root/d/a")
    (tmp_path / "root/d/a").symlink_to(tmp_path / "secret/a")
    for attempt in (lambda: source.read(0), lambda: folder(request_context, [], "root/d")):
        with pytest.raises(AccessDenied):
            attempt()


def test_the_compiled_scan_finds_what_the_plain_one_finds(context, request_context, tmp_path, monkeypatch):
    write(tmp_path / "root", {f"{number % 3}/{number}.png": bytes(number) for number in range(40)})
    (tmp_path / "root/0/link.png").symlink_to("0.png")
    os.mkfifo(tmp_path / "root/1/fifo.png")
    plain = build(context, "ImageFolder", root="root")
    monkeypatch.setattr(stat_loop, "_COMPILED_FROM_FILES", 0)
    monkeypatch.setattr(stat_loop, "_PIECE_BYTES", 20)
    assert {build(each, "ImageFolder", root="root").version for each in (context, request_context)} == {plain.version}


def test_decode_min_side_reduces_a_jpeg_and_is_part_of_the_version(context, tmp_path):
    Image.new("RGB", (800, 400)).save(tmp_path / "1.jpg")
    full, reduced = (build(context, "ImageFolder", root=".", decode_min_side=side) for side in (None, 100))
    assert reduced[0]["image"].shape == (100, 200, 3) and full.version != reduced.version


@pytest.mark.parametrize(("root", "message"), [("absent", "not a folder"), (".", "holds no file")])
def test_a_folder_without_images_is_an_error(context, root, message):
    with pytest.raises(ConfigError, match=message):
        build(context, "ImageFolder", root=root)


def test_demo_pictures_are_distinct_and_the_same_alone_or_in_a_batch():
    demo = Demo()
    batch = demo.read_columns(np.arange(len(demo)))
    assert len({image.tobytes() for image in batch["image"]}) == 500 and batch["image"].shape[1:] == (64, 64, 3)
    assert np.array_equal(demo[123]["image"], batch["image"][123]) and np.array_equal(demo.labels(), batch["label"])
    assert Demo(10**12, 8)[10**12 - 1]["label"] == 9
