import numpy as np
import pytest

from dataservice import hashing
from dataservice.hashing import Draws
from dataservice.transforms import annotations
from dataservice.transforms.flips import RandomHorizontalFlip, RandomVerticalFlip
from dataservice.transforms.fused import fuse
from dataservice.transforms.geometry import CenterCrop, Pad, RandomCrop, RandomResizedCrop, Resize
from dataservice_client.errors import ConfigError

QUARTER_TURN = np.array([[0.0, 1, 0], [-1, 0, 6]])  # Of an image 6 wide, anticlockwise.


def test_a_sample_without_annotations_comes_back_itself():
    plan = fuse([])[0].plan(np.array([[4, 4]]), [])
    for sample in ({"image": None, "label": 1}, (None, 1)):
        assert annotations.move(sample, QUARTER_TURN, (6, 4)) is sample
        assert plan.follow(0, sample) is sample


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int64, np.float32])
def test_masks_turn_with_the_matrix_and_keep_their_dtype(dtype):
    masks = np.arange(48).reshape(2, 4, 6).astype(dtype)
    moved = annotations.move({"mask": masks[0], "masks": masks}, QUARTER_TURN, (6, 5))
    expected = np.pad(np.rot90(masks, axes=(1, 2)), ((0, 0), (0, 0), (0, 1)))
    np.testing.assert_array_equal(moved["masks"], expected, strict=True)
    np.testing.assert_array_equal(moved["mask"], expected[0], strict=True)


def test_boxes_are_clipped_and_polygons_are_not():
    sample = {"boxes": np.float32([[1, 0, 3, 9]]), "polygons": np.int32([[[1, 0], [3, 9]]])}
    moved = annotations.move(sample, QUARTER_TURN, (6, 4))
    np.testing.assert_array_equal(moved["boxes"], np.float32([[0, 3, 4, 5]]), strict=True)
    np.testing.assert_array_equal(moved["polygons"], np.int32([[[0, 5], [9, 3]]]), strict=True)
    assert sample["boxes"].tolist() == [[1, 0, 3, 9]]


def test_ragged_lists_stay_lists():
    moved = annotations.move({"text_polys": [[[1, 0]], [[2, 1], [0, 0]]]}, QUARTER_TURN, (6, 4))
    assert moved == {"text_polys": [[[0, 5]], [[1, 4], [0, 6]]]}


def test_a_sample_with_no_objects_passes():
    sample = {
        "image": np.zeros((4, 6), np.uint8),
        "boxes": np.zeros((0, 4)),
        "polygons": [],
        "masks": np.zeros((0, 4, 6)),
    }
    for moved in (Resize([6, 4])(sample, Draws(0)), annotations.move(sample, QUARTER_TURN, (6, 4))):
        assert (moved["boxes"].shape, moved["polygons"], moved["masks"].shape) == ((0, 4), [], (0, 6, 4))


@pytest.mark.parametrize(
    "field",
    [{"boxes": np.zeros((2, 5))}, {"boxes": [[1, 2, 3, 4], [1]]}, {"polygons": ["a"]}, {"mask": np.ones((3, 3))}],
)
def test_an_annotation_of_the_wrong_shape_is_named(field):
    with pytest.raises(ConfigError, match=next(iter(field))):
        Resize(2)({"image": np.zeros((4, 6), np.uint8), **field}, Draws(0))


@pytest.mark.parametrize(
    "steps",
    [
        [RandomResizedCrop(64, interpolation="nearest"), RandomHorizontalFlip(), RandomVerticalFlip()],
        [RandomHorizontalFlip(), RandomCrop(70), Pad([3, 5, 7, 9]), RandomVerticalFlip()],
        [RandomVerticalFlip(), CenterCrop([60, 130]), Resize(90, "nearest"), RandomCrop(80), Pad(6)],
    ],
)
def test_boxes_and_masks_stay_on_their_object(steps):
    mask = np.zeros((100, 120), np.int64)
    mask[25:70, 40:95] = 255
    sample = {"boxes": np.float32([[40, 25, 95, 70]]), "mask": mask}
    keys = [hashing.derive(seed, np.arange(30)) for seed in range(len(steps))]
    (one,) = fuse(steps)
    plan = one.plan(np.array([mask.shape] * 30), keys)
    for row in range(30):
        moved = plan.follow(row, sample)
        np.testing.assert_array_equal(moved["mask"], plan.render(row, mask.astype(np.uint8)))
        y, x = np.nonzero(moved["mask"])
        np.testing.assert_allclose(moved["boxes"][0], [x.min(), y.min(), x.max() + 1, y.max() + 1], atol=0.51)


def test_a_mask_is_never_blended_or_given_the_images_fill():
    mask = np.uint8([[1, 200], [200, 1]])
    moved = Pad(1, fill=77)(Resize(9, "bicubic")({"image": mask, "mask": mask}, Draws(0)), Draws(0))
    assert set(moved["mask"].ravel()) == {0, 1, 200}
