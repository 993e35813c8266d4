import numpy as np
import pytest
from PIL import Image

from dataservice_client import CollateError, ConfigError, SampleError
from tests.batches import AUGMENT, MEAN, STD, TO_FLOAT, digest, run, write_photos

CENTRE = [{"type": "Resize", "args": {"size": 56}}, {"type": "CenterCrop", "args": {"size": 48}}]
PIPELINES = {
    "random": AUGMENT,
    "cached prefix": CENTRE,
    "prefix, then random": [CENTRE[0], {"type": "RandomCrop", "args": {"size": 40, "padding": 2}}, *TO_FLOAT],
    "not only geometry": [*AUGMENT, {"type": "RandAugment"}, *TO_FLOAT, {"type": "RandomErasing"}],
}


def folder(root):
    return {"type": "ImageFolder", "args": {"root": root}}


@pytest.mark.parametrize(
    ("workers", "flags"), [(1, []), (2, ["--cache-size", "0"]), (3, ["--cache-size", "600kB"]), (1, ["--cache-dir"])]
)
def test_workers_transport_and_cache_change_no_byte(lab, serve, photos, tmp_path, workers, flags):
    flags = [*flags, tmp_path / "cache"] if flags == ["--cache-dir"] else flags
    other = serve({"datasets": {"photos": folder(photos)}}, *flags, workers=workers)
    for transforms in PIPELINES.values():
        options = {"batch_size": 8, "shuffle": True, "transforms": transforms}
        expected = run(lab.client("photos", **options), 2)
        for transport in ("http", "websocket", "shared"):
            assert run(other.client("photos", transport=transport, **options), 2) == expected
    cache = other.get("/status")["cache"]
    assert (cache["hits"] > 0) == ("0" not in flags)
    assert cache["used"] <= cache["capacity"]


def test_real_photographs_are_within_a_grey_level_of_pillow(server, real_data):
    root = real_data / "imagenet"
    assert server.request("PUT", "/datasets/imagenet", json=folder(str(root))).is_success
    loader = server.client("imagenet", batch_size=50, transforms=[{"type": "Resize", "args": {"size": [224, 224]}}])
    images = np.concatenate([batch["image"] for batch in loader]).astype(int)
    for image, path in list(zip(images, sorted(root.glob("*/*")), strict=True))[::5]:
        errors = abs(image - np.asarray(Image.open(path).convert("RGB").resize((224, 224), Image.Resampling.BILINEAR)))
        assert errors.mean() <= 0.5
        assert errors.max() <= 2


def test_images_cross_the_network_as_uint8_and_have_the_same_values_wherever_they_are_finished(lab):
    pixels = next(iter(lab.client("train")))["image"]
    loader = lab.client("train", transforms=AUGMENT + TO_FLOAT)
    in_client = next(iter(loader))["image"]
    assert loader.stats.bytes < 1.1 * pixels.nbytes
    assert np.allclose(in_client, ((pixels / 255 - MEAN) / STD).transpose(0, 3, 1, 2), atol=1e-5)
    before_collate = next(iter(lab.client("train", transforms=AUGMENT + TO_FLOAT, collate_fn="stack_images")))
    after_collate = next(iter(lab.client("train", transforms=AUGMENT + TO_FLOAT, batch_transforms=["double"])))
    assert in_client.dtype == np.float32
    assert np.array_equal(before_collate["image"], in_client)
    assert np.array_equal(after_collate["image"], 2 * in_client)


def test_the_timm_recipe_crosses_the_network_as_uint8_too(lab):
    mixup = [{"type": "Mixup", "args": {"mixup_alpha": 0.8, "cutmix_alpha": 1.0, "num_classes": 3}}]
    options = {"transforms": PIPELINES["not only geometry"], "batch_size": 7}
    loader = lab.client("train", batch_transforms=mixup, **options)
    on_server = lab.client("train", batch_transforms=[*mixup, "double"], **options)
    for batch, doubled in zip(loader, on_server, strict=True):
        assert digest({**batch, "image": 2 * batch["image"]}) == digest(doubled)
        assert np.allclose(batch["label"].sum(axis=1), 1)
    assert loader.stats.bytes < on_server.stats.bytes / 3.5


def test_a_layout_change_may_come_before_the_geometry_but_not_normalize(lab):
    expected = run(lab.client("train", transforms=[*AUGMENT, "ToTensor"]))
    assert run(lab.client("train", transforms=["ToTensor", *AUGMENT])) == expected
    with pytest.raises(ConfigError, match=r"RandomResizedCrop.*before ToTensor"):
        list(lab.client("train", transforms=TO_FLOAT + AUGMENT))


def test_unequal_images_name_the_field_and_come_singly_without_batching(lab, photos):
    with pytest.raises(CollateError, match="image"):
        list(lab.client("photos", batch_size=4))
    for sample, path in zip(lab.client("photos", batch_size=None), sorted(photos.glob("*/*")), strict=True):
        assert np.array_equal(sample["image"], Image.open(path))
        assert sample["label"] == int(path.parent.name[-1])


def test_large_images_stay_right_beside_a_skipped_one(serve, tmp_path):
    files = write_photos(tmp_path / "photos", 6)
    server = serve({"datasets": {"photos": folder("photos")}})
    options = {"batch_size": 6, "transforms": [{"type": "Resize", "args": {"size": [200, 200]}}], "on_error": "skip"}
    options["transforms"].insert(0, "RandomHorizontalFlip")
    (whole,) = server.client("photos", **options)
    files[2].write_bytes(files[2].read_bytes()[:-200])
    assert server.request("POST", "/datasets/photos/refresh").is_success
    (rest,) = server.client("photos", **options)
    assert np.array_equal(rest["image"], np.delete(whole["image"], 2, axis=0))


def test_large_images_that_go_through_a_few_at_a_time_give_the_same_batch(serve, tmp_path):
    (tmp_path / "big").mkdir()
    for number in range(10):
        Image.new("RGB", (1300, 1200), (20 * number, 0, 99)).save(tmp_path / "big" / f"{number}.bmp")
    server = serve({"datasets": {"big": folder("big")}})
    transforms = [{"type": "ColorJitter", "args": {"brightness": 0.5}}, *AUGMENT]
    whole, singly = (list(server.client("big", batch_size=size, transforms=transforms)) for size in (10, 1))
    assert np.array_equal(whole[0]["image"], np.concatenate([batch["image"] for batch in singly]))


def test_a_crop_that_does_not_fit_names_its_file_and_is_never_skipped(lab):
    with pytest.raises(SampleError, match=r"0000\.jpg"):
        list(lab.client("photos", transforms=[{"type": "RandomCrop", "args": {"size": 500}}], on_error="skip"))


@pytest.mark.parametrize("flags", [[], ["--cache-size", "0"]])
def test_damaged_files_are_named_or_skipped_in_every_epoch_whatever_the_crop(serve, tmp_path, flags):
    files = write_photos(tmp_path / "photos", 24)
    files[3].write_bytes(b"")
    files[4].write_bytes(files[4].read_bytes()[:-120] + b"\xff\xd9")
    files[9].write_text("<html>not found</html>")
    server = serve({"datasets": {"photos": folder("photos")}}, *flags)
    with pytest.raises(SampleError, match=files[3].name) as caught:
        list(server.client("photos", batch_size=8, transforms=AUGMENT))
    assert (caught.value.dataset, caught.value.index, caught.value.file) == ("photos", 3, str(files[3]))
    loader = server.client("photos", batch_size=8, transforms=AUGMENT, on_error="skip")
    for _ in range(6):
        assert [indices for _, indices, _ in run(loader)][:2] == [[0, 1, 2, 5, 6, 7], [8, *range(10, 16)]]
    assert loader.stats.skipped == 18
    assert {failure["index"] for failure in server.get("/status")["failures"]} == {3, 4, 9}
