"""Our colour, affine, policy and finishing transforms against torchvision's, at fixed parameters."""

import numpy as np
import pytest
import torch
from PIL import Image

from dataservice import hashing
from dataservice.hashing import Draws
from dataservice.transforms import affine, color, policies, tensor
from dataservice_client.finish import finish

v1 = pytest.importorskip("torchvision.transforms")
v2 = pytest.importorskip("torchvision.transforms.v2")
tv_tensors = pytest.importorskip("torchvision.tv_tensors")


@pytest.fixture(params=["generated", "gray", "photo"])
def picture(request):
    if request.param == "photo":
        return Image.open(min((request.getfixturevalue("real_data") / "imagenet").rglob("*.JPEG"))).convert("RGB")
    smooth = Image.fromarray(np.random.default_rng(0).integers(10, 240, (9, 12, 3), np.uint8)).resize((160, 121))
    return smooth.convert("L") if request.param == "gray" else smooth


def gap(ours, theirs):
    assert ours.shape == np.shape(theirs)
    return abs(ours - np.asarray(theirs).astype(float))


def compare(module, name, args, picture):
    return gap(getattr(module, name)(**args)(np.asarray(picture), Draws(0)), getattr(v2, name)(**args)(picture))


@pytest.mark.parametrize(
    ("name", "args", "mean", "most"),
    [
        *(
            ("ColorJitter", {kind: (x, x)}, 0.7, 2)
            for kind in ("brightness", "contrast", "saturation")
            for x in (0.6, 1.4)
        ),
        # Pillow's own hue is up to 15 levels from the exact one, and ours up to 6.
        *(("ColorJitter", {"hue": (x, x)}, 1.5, 21) for x in (-0.2, 0.1, 0.5)),
        ("Grayscale", {}, 0.1, 1),
        ("Grayscale", {"num_output_channels": 3}, 0.1, 1),
        ("GaussianBlur", {"kernel_size": [5, 9], "sigma": 1.5}, 0.2, 1),
        ("GaussianBlur", {"kernel_size": 23, "sigma": 2.0}, 0.2, 1),
    ],
)
def test_colours_follow_torchvision(picture, name, args, mean, most):
    error = compare(color, name, args, picture)
    assert error.mean() <= mean and error.max() <= most


@pytest.mark.parametrize("interpolation", [0, 2, 3])
@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("RandomRotation", {"degrees": (33, 33)}),
        ("RandomRotation", {"degrees": (-110, -110), "expand": True, "fill": 99}),
        ("RandomRotation", {"degrees": (90, 90), "expand": True}),
        ("RandomRotation", {"degrees": (12, 12), "center": (20, 70)}),
        ("RandomAffine", {"degrees": (25, 25), "scale": (1.2, 1.2), "shear": (10, 10, -5, -5)}),
        ("RandomAffine", {"degrees": (0, 0), "scale": (0.7, 0.7), "shear": (20, 20), "center": (9, 30), "fill": 255}),
    ],
)
def test_affine_maps_follow_torchvision_but_for_the_images_outline(picture, name, args, interpolation):
    error = compare(affine, name, {**args, "interpolation": interpolation}, picture)
    assert (error > {0: 0, 2: 1, 3: 6}[interpolation]).mean() < 0.04


def test_boxes_and_masks_move_as_torchvisions_do():
    args = {"degrees": (25, 25), "scale": (1.2, 1.2), "shear": (10, 10, -5, -5)}
    boxes, mask = np.float32([[40, 30, 70, 55]]), np.random.default_rng(0).integers(0, 9, (90, 120), np.uint8)
    ours = affine.RandomAffine(**args)({"image": mask, "boxes": boxes, "mask": mask}, Draws(0))
    theirs = v2.RandomAffine(**args)(
        tv_tensors.BoundingBoxes(boxes, format="XYXY", canvas_size=mask.shape), tv_tensors.Mask(mask)
    )
    assert gap(ours["boxes"], theirs[0]).max() < 1e-3 and (gap(ours["mask"], theirs[1]) > 0).mean() < 0.002


@pytest.mark.parametrize("name", ["RandAugment", "TrivialAugmentWide"])
@pytest.mark.parametrize("level", [0, 9, 17, 30])
def test_every_policy_operation_follows_torchvision(picture, name, level):
    ours, theirs = getattr(policies, name)(), getattr(v1, name)()
    space = theirs._augmentation_space(31, *[picture.size[::-1]] * (name == "RandAugment"))
    assert tuple(space) == policies.OPERATIONS
    for operation, (amounts, signed) in space.items():
        for sign in (1, -1) if signed else (1,):
            amount = sign * float(amounts[level]) if amounts.ndim else 0.0
            expected = v1.autoaugment._apply_op(picture, operation, amount, v1.InterpolationMode.NEAREST, None)
            error = gap(ours.apply(np.asarray(picture), operation, sign * level / 30), expected)
            assert (error > 2).mean() < (0.02 if operation in ("Rotate", "ShearX", "ShearY") else 1e-9), (
                operation,
                sign,
            )


def test_tensors_follow_torchvision(picture):
    assert not gap(tensor.PILToTensor()(picture, Draws(0)), v1.PILToTensor()(picture)).any()
    floats = v1.ToTensor()(picture)
    assert not gap(tensor.ToTensor()(picture, Draws(0)), floats).any()
    args = {"mean": [0.485, 0.456, 0.406][: len(floats)], "std": [0.229, 0.224, 0.225][: len(floats)]}
    assert gap(tensor.Normalize(**args)(floats, Draws(0)), v1.Normalize(**args)(floats)).max() < 1e-6


def test_erasing_draws_and_fills_boxes_as_torchvision_does():
    torch.manual_seed(0)
    image, erasing = torch.rand(3, 40, 90), tensor.RandomErasing(p=1, value=0.5)
    step = erasing.step((3000, 3, 40, 90), hashing.derive(0, np.arange(3000)))
    ours = np.hstack([step["boxes"][:, :2], step["boxes"][:, 2:] - step["boxes"][:, :2]])
    theirs = np.array([v1.RandomErasing.get_params(image, (0.02, 0.33), (0.3, 3.3), [0.0])[:4] for _ in range(3000)])
    np.testing.assert_allclose([ours.mean(0), ours.std(0)], [theirs.mean(0), theirs.std(0)], rtol=0.07)
    erased = finish(image[None], [{**step, "boxes": step["boxes"][:1]}])[0]
    assert torch.equal(erased, v1.functional.erase(image, *ours[0].tolist(), torch.tensor(0.5)))
