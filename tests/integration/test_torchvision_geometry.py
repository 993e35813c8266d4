import numpy as np
import pytest
from PIL import Image

from dataservice import hashing
from dataservice.hashing import Draws
from dataservice.transforms import flips, geometry
from dataservice.transforms.fused import fuse

torch = pytest.importorskip("torch")
v2 = pytest.importorskip("torchvision.transforms.v2")
tv_tensors = pytest.importorskip("torchvision.tv_tensors")

NEAREST = {"interpolation": Image.NEAREST}


@pytest.mark.parametrize("size", [(37, 50), (64, 41), (20, 23)])
@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("Resize", {"size": 30, **NEAREST}),
        ("Resize", {"size": [71, 13], **NEAREST}),
        ("Resize", {"size": 30, "max_size": 35, **NEAREST}),
        ("Resize", {"size": None, "max_size": 35, **NEAREST}),
        ("CenterCrop", {"size": 30}),
        ("CenterCrop", {"size": [11, 44]}),
        ("Pad", {"padding": [1, 2, 3, 4], "fill": (9, 8, 7)}),
        ("Pad", {"padding": [5, 2], "padding_mode": "reflect"}),
        ("Pad", {"padding": [-5, 2, 3, -1], "padding_mode": "edge"}),
        ("RandomHorizontalFlip", {"p": 1}),
        ("RandomVerticalFlip", {"p": 1}),
    ],
)
def test_the_image_and_its_boxes_are_as_in_torchvision(name, args, size):
    pixels = np.random.default_rng(0).integers(0, 256, (*size, 3), np.uint8)
    boxes = np.float32([[0, 0, size[1], size[0]], [2.5, 3, 11, 19.25]])
    theirs = getattr(v2, name)(**args)
    ours = getattr(flips if "Flip" in name else geometry, name)(**args)({"image": pixels, "boxes": boxes}, Draws(0))
    if "padding_mode" in args:  # With one, torchvision refuses boxes, and fails to crop a Pillow image.
        np.testing.assert_array_equal(ours["image"], theirs(torch.tensor(pixels).permute(2, 0, 1)).permute(1, 2, 0))
    else:
        np.testing.assert_array_equal(ours["image"], theirs(Image.fromarray(pixels)))
        moved = theirs(tv_tensors.BoundingBoxes(boxes, format="XYXY", canvas_size=size))
        # Where CenterCrop pads by an odd amount, torchvision's boxes can be a pixel off its image.
        pads = name == "CenterCrop" and np.greater(args["size"], size).any()
        np.testing.assert_allclose(ours["boxes"], moved, atol=1 if pads else 1e-4)


@pytest.mark.parametrize("size", [(375, 500), (60, 900)])
@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("RandomResizedCrop", {"size": 224}),
        ("RandomResizedCrop", {"size": 96, "scale": (0.05, 0.3), "ratio": (0.5, 3)}),
        ("RandomCrop", {"size": 400, "padding": [3, 9], "pad_if_needed": True}),
    ],
)
def test_random_crops_are_distributed_as_in_torchvision(name, args, size):
    rows, theirs = 5000, getattr(v2, name)(**args)
    torch.manual_seed(0)
    drawn = [theirs.make_params([torch.empty(0, *size)]) for _ in range(rows)]
    expected = [
        (each["left"] - left, each["top"] - top, each["width"], each["height"])
        for each in drawn
        for left, top, *_ in [each.get("padding", (0, 0))]
    ]
    plan = fuse([getattr(geometry, name)(**args)])[0].plan(
        np.array([size] * rows), [hashing.derive(0, np.arange(rows))]
    )
    square = np.array([plan.follow(row, {"polygons": [[[0, 0], [1, 1]]]})["polygons"][0] for row in range(rows)])
    scale = square[:, 1] - square[:, 0]
    found = np.rint(np.hstack([-square[:, 0] / scale, args["size"] / scale]))
    for ours, reference in zip(np.sort(found.T), np.sort(np.transpose(expected)), strict=True):
        gap = np.searchsorted(ours, reference, "right") - np.searchsorted(reference, reference, "right")
        assert np.abs(gap).max() / rows < 0.04  # Kolmogorov and Smirnov's test, at one in a thousand.
