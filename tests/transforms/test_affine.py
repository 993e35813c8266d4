import numpy as np
import pytest
from PIL import Image

from dataservice.config.context import Bound
from dataservice.config.specs import Component
from dataservice.hashing import Draws
from dataservice.transforms.affine import RandomAffine, RandomRotation
from dataservice.transforms.base import Transform
from dataservice_client.errors import ConfigError, LimitExceeded

PICTURE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (9, 12, 3), np.uint8)).resize((80, 61))
IMAGE = np.asarray(PICTURE)


@pytest.mark.parametrize("angle", [0, 17.3, -100, 90, 180, 270])
@pytest.mark.parametrize("args", [{}, {"expand": True}, {"center": (10, 25)}])
def test_nearest_rotation_picks_pillows_pixels(angle, args):
    ours = RandomRotation((angle, angle), fill=[1, 2, 3], **args)(IMAGE, Draws(0))
    theirs = np.asarray(PICTURE.rotate(angle, fillcolor=(1, 2, 3), **args))
    assert ours.shape == theirs.shape
    assert (ours != theirs).any(axis=2).mean() <= (0.01 if angle % 90 else 0)


@pytest.mark.parametrize(("name", "code"), [("bilinear", 2), ("bicubic", 3)])
def test_smooth_rotation_follows_pillow_away_from_the_edge(name, code):
    ours = RandomRotation((20, 20), interpolation=name)(IMAGE, Draws(0))
    error = abs(ours - np.asarray(PICTURE.rotate(20, code), float))[15:-15, 15:-15]
    # Pillow rounds down, which alone is half a level, and its cubic is a little sharper than OpenCV's.
    assert error.mean() < 1 and error.max() <= {"bilinear": 1, "bicubic": 5}[name]


def test_an_affine_map_is_torchvisions():
    # torchvision's inverse matrix for the angle 25, scale 1.2 and shears 10 and -5, about the middle of the picture.
    inverse = [0.681506, 0.479921, -1.897842, -0.418258, 0.724445, 25.134771]
    ours = RandomAffine((25, 25), scale=(1.2, 1.2), shear=(10, 10, -5, -5))(IMAGE, Draws(0))
    assert (ours != PICTURE.transform(PICTURE.size, Image.Transform.AFFINE, inverse)).any(axis=2).mean() < 0.01


def test_shifts_are_whole_pixels_up_to_each_share():
    sample, shifting = {"image": IMAGE, "polygons": np.zeros((1, 1, 2))}, RandomAffine(0, translate=(0.05, 0.1))
    shifts = np.array([shifting(sample, Draws(key))["polygons"][0, 0] for key in range(300)])
    assert (set(shifts[:, 0]), set(shifts[:, 1])) == (set(range(-4, 5)), set(range(-6, 7)))


@pytest.mark.parametrize("transform", [RandomRotation(180, expand=True), RandomAffine(40, (0.1, 0.1), (0.8, 1.2), 10)])
@pytest.mark.parametrize("key", range(4))
def test_boxes_polygons_and_masks_follow_the_pixels(transform, key):
    mask = np.zeros((61, 80), np.int64)
    mask[20:35, 30:55] = 1
    corners = [[[30.0, 20], [55, 20], [55, 35], [30, 35]]]
    sample = {
        "image": mask.astype(np.uint8),
        "mask": mask,
        "boxes": [[30.0, 20, 55, 35]],
        "polygons": np.array(corners),
    }
    moved = transform(sample, Draws(key))
    rows, columns = moved["image"].nonzero()
    assert (moved["mask"] != moved["image"]).sum() <= 1
    np.testing.assert_allclose(
        moved["boxes"][0], [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1], atol=1.5
    )
    np.testing.assert_allclose(moved["polygons"][0].mean(0), [columns.mean() + 0.5, rows.mean() + 0.5], atol=0.3)


@pytest.mark.parametrize("image", [IMAGE[..., :1], IMAGE[..., 0], IMAGE[:1, :1], IMAGE.astype(np.float32)])
@pytest.mark.parametrize("interpolation", ["nearest", "bilinear", "bicubic"])
@pytest.mark.parametrize("scale", [1e-6, 1, 1e6])
def test_shape_and_dtype_stay_even_at_extreme_arguments(image, interpolation, scale):
    moved = RandomAffine(180, scale=(scale, scale), shear=89, center=(1e6, 0), interpolation=interpolation)(
        image, Draws(1)
    )
    assert (moved.shape, moved.dtype) == (image.shape, image.dtype)


@pytest.mark.parametrize(
    ("args", "image", "error", "message"),
    [
        ({"degrees": -5}, IMAGE, ConfigError, "degrees"),
        ({"degrees": [5, 1]}, IMAGE, ConfigError, "smaller bound first"),
        ({"degrees": 5, "fill": [1, 2]}, IMAGE, ConfigError, "fill has 2 values"),
        ({"degrees": 5, "fill": 300}, IMAGE, ConfigError, "cannot hold"),
        ({"degrees": 5}, IMAGE.transpose(2, 0, 1), ConfigError, "before ToTensor"),
        ({"degrees": [45, 45], "expand": True}, np.zeros((1, 30_000), np.uint8), LimitExceeded, "pixels"),
    ],
)
def test_what_cannot_be_turned_is_refused(context, args, image, error, message):
    with pytest.raises(error, match=message):
        Transform.build(Bound(Component(type="RandomRotation", args=args), context))(image, Draws(0))
