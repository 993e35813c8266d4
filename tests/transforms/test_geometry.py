import numpy as np
import pytest
import torch
from PIL import Image

from dataservice import hashing
from dataservice.config.context import Bound
from dataservice.config.specs import Component
from dataservice.hashing import Draws
from dataservice.transforms.base import Transform
from dataservice.transforms.flips import RandomHorizontalFlip, RandomVerticalFlip
from dataservice.transforms.fused import fuse
from dataservice.transforms.geometry import CenterCrop, Pad, RandomCrop, RandomResizedCrop, Resize
from dataservice_client.errors import ConfigError

FILTERS = {"nearest": Image.NEAREST, "bilinear": Image.BILINEAR, "bicubic": Image.BICUBIC}


def noise(*shape):
    return np.random.default_rng(0).integers(0, 256, shape, np.uint8)


def plan_for(step, size, rows):
    return fuse([step])[0].plan(np.array([size] * rows), [hashing.derive(0, np.arange(rows))])


def crops(step, size, rows=4000):
    """Return the left, top, width and height of the part that each row shows, from where a unit square goes."""
    plan, square = plan_for(step, size, rows), {"polygons": np.array([[[0.0, 0], [1, 1]]])}
    corners = np.array([plan.follow(row, square)["polygons"][0] for row in range(rows)])
    scale = corners[:, 1] - corners[:, 0]
    return np.rint(np.hstack([-corners[:, 0] / scale, plan.shape(0, 0)[::-1] / scale])).T


def assert_as_pillow(pixels, size, name):
    image, found = Image.fromarray(pixels), Resize(size, name)(pixels, Draws(0)).astype(int)
    error = np.abs(found - np.asarray(image.resize(size[::-1], FILTERS[name])))
    assert error.mean() <= 0.4 or error.size < 100
    if name == "bicubic":  # Overshoot is clipped between the passes, and their order varies with Pillow's version.
        across = image.resize((size[1], image.height), Image.BICUBIC)
        error = np.abs(found - np.asarray(across.resize(size[::-1], Image.BICUBIC)))
    assert error.max() <= (0 if name == "nearest" else 2)


@pytest.mark.parametrize("name", FILTERS)
@pytest.mark.parametrize(
    ("shape", "size"),
    [
        ((375, 500, 3), (224, 224)),
        ((3000, 4000, 3), (224, 224)),
        ((1500, 2000, 3), (1, 1)),
        ((1, 1, 3), (70, 90)),
        ((28, 28), (224, 224)),
        ((640, 480), (41, 31)),
        ((63, 65, 3), (64, 64)),
        ((100, 900, 3), (300, 7)),
    ],
)
def test_resizing_noise_is_as_pillow_does_it(shape, size, name):
    assert_as_pillow(noise(*shape), size, name)


@pytest.mark.parametrize("name", FILTERS)
def test_resizing_photographs_is_as_pillow_does_it(real_data, name):
    files = sorted(file for file in (real_data / "imagenet").rglob("*") if file.is_file())
    for file in files[:: len(files) // 12]:
        assert_as_pillow(np.asarray(Image.open(file).convert("RGB")), (224, 200), name)


def test_nearest_breaks_ties_as_pillow_does():
    for width in range(1, 40):
        for new in range(1, 40):
            assert_as_pillow(np.arange(width, dtype=np.uint8)[None], (1, new), "nearest")


@pytest.mark.parametrize("name", FILTERS)
@pytest.mark.parametrize("side", [3, 19, 20, 38, 150, 300, 400])
def test_flat_colours_stay_exact(name, side):
    pixels = np.broadcast_to(np.array([0, 1, 127, 128, 129, 254, 255], np.uint8), (300, 300, 7))
    assert (Resize(side, name)(pixels, Draws(0)) == pixels[0, 0]).all()


@pytest.mark.parametrize("name", FILTERS)
def test_resizing_to_the_same_size_changes_nothing(name):
    np.testing.assert_array_equal(Resize(70, name)(noise(70, 90, 3), Draws(0)), noise(70, 90, 3))


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
@pytest.mark.parametrize("antialias", [False, True])
@pytest.mark.parametrize("name", ["bilinear", "bicubic"])
@pytest.mark.parametrize("size", [(31, 40), (170, 200)])
def test_resizing_is_as_torch_does_it(size, name, antialias, dtype):
    pixels = (noise(100, 120, 3) // 2 + 64).astype(dtype)
    tensor = torch.from_numpy(pixels).permute(2, 0, 1)[None].float()
    expected = torch.nn.functional.interpolate(tensor, size, mode=name, antialias=antialias)[0].permute(1, 2, 0)
    found = Resize(size, name, antialias=antialias)(pixels, Draws(0))
    assert found.dtype == dtype
    np.testing.assert_allclose(found, expected, atol=1.5 if dtype == np.uint8 else 0.01)


@pytest.mark.parametrize(
    ("arguments", "size", "expected"),
    [
        ({"size": 256}, (375, 500), (256, 341)),
        ({"size": [256]}, (500, 333), (384, 256)),
        ({"size": [10, 20]}, (500, 333), (10, 20)),
        ({"size": 256, "max_size": 300}, (375, 500), (225, 300)),
        ({"size": 256, "max_size": 400}, (375, 500), (256, 341)),
        ({"size": None, "max_size": 640}, (375, 500), (480, 640)),
        ({"size": None, "max_size": 10}, (1, 500), (1, 10)),
    ],
)
def test_resize_chooses_the_size_that_torchvision_does(arguments, size, expected):
    assert plan_for(Resize(**arguments), size, 1).shape(0, 0) == expected


@pytest.mark.parametrize(("side", "corner"), [(4, 0), (5, 0), (6, 1), (7, 2), (9, 2), (3, 0), (2, -1), (1, -1)])
def test_a_centre_crop_rounds_as_torchvision_does_and_pads_a_small_image(side, corner):
    pixels = noise(side, side, 3)
    expected = np.asarray(Image.fromarray(pixels).crop((corner, corner, corner + 4, corner + 4)))
    np.testing.assert_array_equal(CenterCrop(4)(pixels, Draws(0)), expected)


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "symmetric"])
@pytest.mark.parametrize("shape", [(1, 1, 3), (3, 2, 1), (70, 40, 3)])
@pytest.mark.parametrize(
    ("padding", "widths"), [(2, [(2, 2), (2, 2)]), ([1, 9], [(9, 9), (1, 1)]), ([20, 2, 0, 4], [(2, 4), (20, 0)])]
)
def test_padding_is_as_numpy_does_it(padding, widths, shape, mode):
    expected = np.pad(noise(*shape), [*widths, (0, 0)], mode)
    np.testing.assert_array_equal(Pad(padding, padding_mode=mode)(noise(*shape), Draws(0)), expected)


@pytest.mark.parametrize("width", [170, 171, 700])
def test_long_rows_are_flipped_and_padded_as_numpy_does_it(width):
    image = noise(9, width, 3)
    assert np.array_equal(RandomVerticalFlip(1)(image, Draws(0)), image[::-1])
    assert np.array_equal(Pad(2)(image, Draws(0)), np.pad(image, [(2, 2), (2, 2), (0, 0)]))


def test_negative_padding_crops_first():
    assert Pad([-2, 0, 3, 0], padding_mode="reflect")(np.uint8([[1, 2, 3, 4]]), Draws(0)).tolist() == [[3, 4, 3, 4, 3]]


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
@pytest.mark.parametrize("channels_first", [False, True])
@pytest.mark.parametrize("side", [1, 70])
def test_the_fill_may_be_a_colour(side, channels_first, dtype):
    plan = fuse([Pad(1, [1, 2, 3])], channels_first)[0].plan(np.array([[side, side]]), [np.zeros(1, np.uint64)])
    expected = np.full((side + 2, side + 2, 3), [1, 2, 3])
    expected[1:-1, 1:-1] = 9
    found = plan.render(0, np.full((side, side, 3), 9, dtype))
    np.testing.assert_array_equal(found.transpose(1, 2, 0) if channels_first else found, expected)


@pytest.mark.parametrize(("fill", "message"), [([1, 2], "3 channels"), (256, "cannot hold"), (-1, "cannot hold")])
def test_a_fill_that_does_not_suit_the_image_is_refused(fill, message):
    with pytest.raises(ConfigError, match=message):
        Pad(1, fill)(noise(2, 2, 3), Draws(0))


def test_a_padded_random_crop_takes_every_place_equally_often():
    left, top, *_ = crops(RandomCrop(32, padding=2), (32, 32))
    places, counts = np.unique([left, top], axis=1, return_counts=True)
    assert places.T.tolist() == [[x, y] for x in range(-2, 3) for y in range(-2, 3)]
    assert np.abs(counts - 160).max() < 50


def test_pad_if_needed_puts_a_small_image_anywhere_in_the_crop():
    left, top, *_ = crops(RandomCrop(6, pad_if_needed=True), (3, 8), rows=200)
    assert (set(top), set(left)) == ({-3, -2, -1, 0}, {0, 1, 2})


def test_a_resized_crop_draws_as_torchvision_does():
    # The left, top, width and height of 100,000 draws of torchvision's RandomResizedCrop on such an image.
    drawn = crops(RandomResizedCrop(224), (375, 500))
    np.testing.assert_allclose(drawn.mean(1), [108.7, 52.3, 282.0, 270.3], atol=4)
    np.testing.assert_allclose(drawn.std(1), [80.3, 50.8, 86.5, 70.4], atol=3)


@pytest.mark.parametrize(("size", "expected"), [((30, 900), [430, 0, 40, 30]), ((900, 30), [0, 430, 30, 40])])
def test_a_resized_crop_that_never_fits_takes_the_middle(size, expected):
    assert crops(RandomResizedCrop(8), size, rows=5).T.tolist() == [expected] * 5


def test_a_resized_crop_reads_nothing_outside_the_crop():
    step, pixels = RandomResizedCrop(50), noise(200, 300, 3)
    plan = plan_for(step, (200, 300), 20)
    for row, (left, top, width, height) in enumerate(crops(step, (200, 300), 20).T.astype(int)):
        expected = Resize([50, 50])(pixels[top : top + height, left : left + width], Draws(0))
        np.testing.assert_array_equal(plan.render(row, pixels), expected)
        assert plan.window(row) == (top, left, top + height, left + width)


@pytest.mark.parametrize(("flip", "axis"), [(RandomHorizontalFlip, 1), (RandomVerticalFlip, 0)])
@pytest.mark.parametrize(("p", "least", "most"), [(0, 0, 0), (0.25, 210, 290), (1, 1000, 1000)])
def test_a_flip_happens_with_its_probability(flip, axis, p, least, most):
    pixels, plan = noise(3, 20, 3), plan_for(flip(p), (3, 20), 1000)
    outputs = np.array([plan.render(row, pixels) for row in range(1000)])
    flipped = (outputs == np.flip(pixels, axis)).all((1, 2, 3))
    assert least <= flipped.sum() <= most
    assert (outputs[~flipped] == pixels).all()


def test_only_steps_that_ignore_their_draws_are_deterministic():
    assert all(step.deterministic for step in (Resize(1), CenterCrop(1), Pad(1), RandomHorizontalFlip(1)))
    assert not any(step.deterministic for step in (RandomCrop(1), RandomResizedCrop(1), RandomVerticalFlip()))


def test_a_spec_takes_lists_and_pillows_numbers(context):
    args = {"size": [4, 6], "scale": [0.5, 1], "interpolation": 3}
    step = Transform.build(Bound(Component(type="RandomResizedCrop", args=args), context))
    assert step(noise(9, 9, 3), Draws(0)).shape == (4, 6, 3)


@pytest.mark.parametrize(
    ("name", "args", "message"),
    [
        ("Resize", {"size": 0}, "size"),
        ("Resize", {"size": 10**9}, "size"),
        ("Resize", {"size": [1, 2, 3]}, "size"),
        ("Resize", {"size": None}, "give size"),
        ("Resize", {"size": 9, "max_size": 9}, "max_size"),
        ("Resize", {"size": 9, "interpolation": "lanczos"}, "interpolation"),
        ("Pad", {"padding": [1, 2, 3]}, "padding"),
        ("RandomCrop", {"size": 9, "padding_mode": "wrap"}, "padding_mode"),
        ("RandomResizedCrop", {"size": 9, "scale": [1, 0.5]}, "scale"),
        ("RandomResizedCrop", {"size": 9, "ratio": [0, 1]}, "ratio"),
        ("RandomHorizontalFlip", {"p": 2}, "p"),
    ],
)
def test_a_bad_argument_is_named(context, name, args, message):
    with pytest.raises(ConfigError, match=message):
        Transform.build(Bound(Component(type=name, args=args), context))
