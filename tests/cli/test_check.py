import os
import pty
import struct
import zlib

from tests.batches import user, write_photos
from tests.cli.commands import complaint, run, run_json, write_config


def png_that_claims(side):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(b"\0")) + chunk(b"IEND", b"")


def test_every_bad_file_is_listed_on_one_harmless_line(tmp_path):
    files = write_photos(tmp_path, 40)
    files[3].write_bytes(b"")
    files[17].write_bytes(files[17].read_bytes()[:900])
    (tmp_path / "class1/huge.png").write_bytes(png_that_claims(30_000))
    (tmp_path / "class2/\x1b[2J\nall good.jpg").write_text("not a picture")
    done = run("check", tmp_path)
    *lines, summary = done.stdout.splitlines()
    assert (done.returncode, summary, done.stderr) == (1, "images: 42 samples read, 4 bad", "")
    names = files[3].name, files[17].name, "huge.png", r"\x1b[2J\nall good.jpg"
    assert [sum(name in line for line in lines) for name in names] == [1, 1, 1, 1]
    assert len(lines) == 4


def test_all_datasets_are_read_past_missing_files_exceptions_and_crashes(tmp_path):
    files = write_photos(tmp_path / "photos", 3)
    (tmp_path / "list.txt").write_text("".join(f"{path} 0\n" for path in [*files, tmp_path / "photos/gone.jpg"]))
    datasets = {
        "listed": {"type": "ListFile", "args": {"path": "list.txt", "root": "."}},
        "raising": user("Faulty", length=20_000, bad=[0, 7, 19_999], how="raise"),
        "crashing": user("Faulty", length=300, bad=[150, 151], how="exit"),
        "hanging": user("Faulty", length=5, bad=[2], how="hang"),
        "breaking": user("Counting", length=50, fails_at=30),
        "iterable": user("Counting", length=21),
        "unopened": {"type": "Coco", "args": {"annotations": "list.txt", "root": "."}},
        "empty": user("Numbers", length=0),
    }
    config = write_config(tmp_path, datasets=datasets, pools={"default": {"deadline": 0.5}})
    found = {each["name"]: each for each in run_json("check", config, status=1)["checked"]}
    bad = {name: [failure["index"] for failure in each["bad"]] for name, each in found.items()}
    assert "gone.jpg" in found["listed"]["bad"][0]["file"]
    assert "the feed broke" in found["breaking"]["bad"][0]["detail"]
    assert len(bad.pop("breaking")) == 1
    expected = {"listed": [3], "raising": [0, 7, 19_999], "crashing": [150, 151], "hanging": [2]}
    assert bad == {**expected, "iterable": [], "unopened": [None], "empty": []}
    assert [found[name]["samples"] for name in ("raising", "crashing", "iterable")] == [20_000, 300, 21]


def test_a_loaders_name_runs_its_transforms_and_prints_stay_out_of_the_json(tmp_path):
    (tmp_path / "noisy.py").write_text(
        "def odd(sample):\n    print('hello')\n    assert sample[1] % 2\n    return sample"
    )
    loaders = {"train": {"dataset": "numbers", "batch_size": 64, "shuffle": True, "transforms": ["noisy.odd"]}}
    config = write_config(tmp_path, datasets={"numbers": user("Numbers", length=3)}, loaders=loaders)
    flags = "--set", "datasets.numbers.args.length=9", "--limit", 6
    (result,) = run_json("check", config, "train", *flags, status=1)["checked"]
    assert (result["samples"], [failure["index"] for failure in result["bad"]]) == (6, [0, 2, 4])


def test_good_data_passes_with_a_bar_on_a_terminal(photos):
    ours, theirs = pty.openpty()
    done = run("check", photos, stderr=theirs, env={"TERM": "xterm"})
    os.close(theirs)
    shown = os.read(ours, 1 << 16)
    os.close(ours)
    assert (done.returncode, done.stdout) == (0, "images: 50 samples read, all good\n")
    assert b"samples read" in shown


def test_a_mistake_gets_one_line(photos, tmp_path):
    assert "did you mean 'images'" in complaint("check", photos, "imagse")
    assert "does not exist" in complaint("check", tmp_path / "absent.yaml")


def test_help_loads_no_heavy_library():
    done = run("check", "--help", env={"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "click" in imported
    assert not imported & {"numba", "fastapi", "cv2", "rich"}
