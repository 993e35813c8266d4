import numpy as np
from PIL import Image

from tests.batches import user
from tests.cli.commands import complaint, run, run_json, write_config


def test_the_sheet_shows_the_batch_that_the_rank_gets(server, tmp_path):
    place = "--epoch", 2, "--step", 1, "--rank", 1, "--world-size", 2, "--batch-size", 3
    found = run_json("preview", "-o", tmp_path / "sheet.png", "--side", 48, *place)
    with server.client("demo-train", rank=1, world_size=2, batch_size=3) as loader:
        loader.set_epoch(2)
        batches = iter(loader)
        next(batches)
        image, indices = next(batches)["image"][0], loader.info.indices.tolist()
    assert [row["index"] for row in found["rows"]] == indices
    with Image.open(tmp_path / "sheet.png") as sheet:
        assert sheet.format == "PNG"
        windows = np.lib.stride_tricks.sliding_window_view(np.asarray(sheet)[:120, :140], image.shape)
    assert min(np.abs(row.astype(np.int16) - image).mean(axis=(1, 2, 3, 4)).min() for row in windows) < 4


def test_text_gets_a_sheet_too(tmp_path):
    config = write_config(tmp_path, datasets={"notes": user("Structured", length=3)})
    done = run("preview", config, cwd=tmp_path)
    assert done.stdout == "Wrote preview.png: 3 of 3 rows of notes, epoch 0, step 0\n"
    with Image.open(tmp_path / "preview.png") as sheet:
        assert np.asarray(sheet)[50:].min() < 128


def test_a_mistake_gets_one_line_and_no_file(tmp_path):
    assert "no step 99" in complaint("preview", "--step", 99, "-o", tmp_path / "sheet.png")
    assert "must end in .png" in complaint("preview", "-o", tmp_path / "config.yaml")
    assert not list(tmp_path.iterdir())
