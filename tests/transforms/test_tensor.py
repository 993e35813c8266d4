import numpy as np
import pytest
import torch
from PIL import Image

from dataservice import hashing
from dataservice.config.context import Bound
from dataservice.config.specs import Component
from dataservice.hashing import Draws
from dataservice.transforms.base import Transform
from dataservice.transforms.tensor import Normalize, PILToTensor, RandomErasing, ToTensor
from dataservice_client.errors import ConfigError

IMAGE = np.random.default_rng(0).integers(0, 256, (20, 30, 3), np.uint8)
KEYS = hashing.derive(1, np.arange(2000))


@pytest.mark.parametrize("image", [IMAGE, IMAGE[..., 0], Image.fromarray(IMAGE), IMAGE[:1, :1]])
def test_images_become_channel_first(image):
    expected = np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)
    laid_out = PILToTensor()({"image": image}, Draws(0))["image"]
    assert np.array_equal(laid_out, expected) and laid_out.flags.c_contiguous and laid_out.dtype == np.uint8
    assert np.array_equal(ToTensor()((image, 1), Draws(0))[0], expected / np.float32(255))


def test_normalize_takes_a_users_tensor_and_keeps_its_dtype():
    result, label = Normalize(mean=[1, 2], std=2)((torch.full((2, 1, 1), 5, dtype=torch.float64), "y"), Draws(0))
    assert (result.ravel().tolist(), result.dtype, label) == ([2, 1.5], np.float64, "y")


def test_erased_boxes_have_the_asked_chance_area_and_shape():
    boxes = RandomErasing(p=0.3, scale=(0.1, 0.2), ratio=(2, 3)).step((2000, 3, 200, 300), KEYS)["boxes"]
    boxes = boxes[boxes.any(axis=1)]
    heights, widths = (boxes[:, 2:] - boxes[:, :2]).T
    assert len(boxes) == pytest.approx(600, abs=70)
    areas, ratios = heights * widths / 60_000, heights / widths
    assert [areas.min(), areas.max(), ratios.min(), ratios.max()] == pytest.approx([0.1, 0.2, 2, 3], rel=0.03)
    assert boxes.min() == 0 and boxes.max(axis=0)[2:].tolist() == [200, 300]


def test_a_rows_draws_depend_on_its_own_key_alone():
    erasing = RandomErasing(value="random")
    whole, part = erasing.step((9, 3, 20, 30), KEYS[:9]), erasing.step((4, 3, 20, 30), KEYS[5:9])
    assert np.array_equal(whole["boxes"][5:], part["boxes"]) and np.array_equal(whole["keys"][5:], part["keys"])


def test_erasing_one_sample_fills_one_rectangle_of_a_copy():
    image = np.zeros((3, 20, 30), np.uint8)
    erased = RandomErasing(p=1, value=[1, 2, 3])(image, Draws(4))
    rows, columns = erased[0].nonzero()
    image[:, rows.min() : rows.max() + 1, columns.min() : columns.max() + 1] += np.uint8([[[1]], [[2]], [[3]]])
    assert np.array_equal(erased, image)


@pytest.mark.parametrize("transform", [RandomErasing(), Normalize([0, 0, 0], 1)])
def test_channel_last_images_are_refused(transform):
    with pytest.raises(ConfigError, match="ToTensor"):
        transform(IMAGE.astype(np.float32), Draws(0))


@pytest.mark.parametrize(
    ("name", "args", "message"),
    [
        ("Normalize", {"mean": 0, "std": [1, 0, 1]}, "zero"),
        ("Normalize", {"mean": [0, 0], "std": [1, 1, 1]}, "2 values"),
        ("RandomErasing", {"scale": [0.5, 0.1]}, "smaller bound first"),
        ("RandomErasing", {"value": "noise"}, "value"),
        ("ToTensor", {"scale": True}, "scale"),
    ],
)
def test_bad_arguments_fail_when_the_spec_is_opened(context, name, args, message):
    with pytest.raises(ConfigError, match=message):
        Transform.build(Bound(Component(type=name, args=args), context))
