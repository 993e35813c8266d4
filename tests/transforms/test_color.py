import colorsys

import numpy as np
import pytest
import torch
from PIL import Image, ImageEnhance, ImageOps

from dataservice.config.context import Bound
from dataservice.config.specs import Component
from dataservice.hashing import Draws
from dataservice.transforms import pixels
from dataservice.transforms.base import Transform
from dataservice.transforms.color import ColorJitter, GaussianBlur, Grayscale
from dataservice_client.errors import ConfigError

RGB = (np.random.default_rng(0).beta(2, 3, (45, 61, 3)) * [255, 200, 120] + [0, 20, 60]).astype(np.uint8)
RGB.flags.writeable = False
IMAGES = [RGB, RGB[..., 1], RGB[::-1, ::2], RGB[:1, :2], np.full((30, 30, 3), 77, np.uint8)]


def gap(ours, theirs):
    assert ours.shape == np.shape(theirs) and ours.dtype == np.uint8
    return np.abs(ours - np.asarray(theirs, float))


@pytest.mark.parametrize("image", IMAGES)
@pytest.mark.parametrize("factor", [0, 0.37, 1, 1.27, 1.9])
@pytest.mark.parametrize(
    ("ours", "theirs", "levels"),
    [
        (pixels.brightness, ImageEnhance.Brightness, 1),
        (pixels.contrast, ImageEnhance.Contrast, 1),
        (pixels.saturation, ImageEnhance.Color, 2),
        (pixels.sharpness, ImageEnhance.Sharpness, 1),
    ],
)
def test_enhancements_follow_pillow(image, factor, ours, theirs, levels):
    most = gap(ours(image, factor), theirs(Image.fromarray(image)).enhance(factor)).max()
    assert most <= (0 if factor == 1 else levels)


@pytest.mark.parametrize("image", IMAGES)
@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("autocontrast", ()),
        ("equalize", ()),
        ("posterize", (2,)),
        ("posterize", (8,)),
        ("solarize", (99.5,)),
        ("solarize", (0,)),
    ],
)
def test_table_operations_equal_pillows(image, name, args):
    assert not gap(getattr(pixels, name)(image, *args), getattr(ImageOps, name)(Image.fromarray(image), *args)).any()


@pytest.mark.parametrize("turns", [-0.5, -0.1, 0.03, 0.25])
def test_hue_turns_the_colour_wheel(turns):
    hsv = [colorsys.rgb_to_hsv(*pixel) for pixel in RGB.reshape(-1, 3).tolist()]
    exact = np.reshape([colorsys.hsv_to_rgb((h + turns) % 1, s, v) for h, s, v in hsv], RGB.shape)
    error = gap(ColorJitter(hue=(turns, turns))(RGB, Draws(0)), exact)
    assert error.mean() < 0.6 and error.max() < 6


def test_jitter_draws_factors_around_one_and_varies_its_order():
    gray = np.full((1, 1, 1), 100, np.uint8)
    levels = [ColorJitter(brightness=0.4, hue=0.1)(gray, Draws(key))[0, 0, 0] for key in range(300)]
    assert [min(levels), np.mean(levels), max(levels)] == pytest.approx([60, 100, 140], abs=4)
    fixed = ColorJitter(brightness=(2, 2), contrast=(0.2, 0.2))
    assert len({fixed(RGB, Draws(key)).tobytes() for key in range(20)}) == 2


@pytest.mark.parametrize("image", IMAGES)
@pytest.mark.parametrize(("channels", "mode"), [(1, "L"), (3, "RGB")])
def test_grayscale_follows_pillow(image, channels, mode):
    assert gap(Grayscale(channels)(image, Draws(0)), Image.fromarray(image).convert("L").convert(mode)).max() <= 1


@pytest.mark.parametrize(("sides", "sigma"), [([3, 3], 2.0), ([5, 9], 1.0), ([23, 23], 0.1), ([23, 23], 2.0)])
def test_blur_is_a_gaussian_convolution_over_a_reflected_image(sides, sigma):
    across, down = (torch.softmax(-((torch.arange(side) - side // 2) ** 2) / (2 * sigma**2), 0) for side in sides)
    planes = torch.tensor(RGB).permute(2, 0, 1)[:, None].float()
    planes = torch.nn.functional.pad(planes, [side // 2 for side in sides for _ in "ab"], "reflect")
    exact = torch.conv2d(planes, torch.outer(down, across)[None, None])[:, 0].permute(1, 2, 0).numpy()
    assert gap(GaussianBlur(sides, sigma)(RGB, Draws(0)), exact).max() < 1


@pytest.mark.parametrize("image", [RGB.transpose(2, 0, 1), RGB / 255, RGB[:0]])
@pytest.mark.parametrize("transform", [ColorJitter(0.1), Grayscale(), GaussianBlur(3)])
def test_tensors_are_refused_with_the_fix(transform, image):
    with pytest.raises(ConfigError, match="put it before ToTensor"):
        transform(image, Draws(0))


@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("ColorJitter", {"brightness": -1}),
        ("ColorJitter", {"contrast": [2, 1]}),
        ("ColorJitter", {"hue": 0.6}),
        ("Grayscale", {"num_output_channels": 2}),
        ("GaussianBlur", {"kernel_size": 4}),
        ("GaussianBlur", {"kernel_size": 10**9 + 1}),
        ("GaussianBlur", {"sigma": 0, "kernel_size": 3}),
    ],
)
def test_bad_arguments_are_named(context, name, args):
    with pytest.raises(ConfigError, match=next(iter(args))):
        Transform.build(Bound(Component(type=name, args=args), context))
