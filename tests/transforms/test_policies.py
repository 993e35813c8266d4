from collections import Counter

import numpy as np
import pytest
from PIL import Image, ImageEnhance, ImageOps

from dataservice.config.context import Bound
from dataservice.config.specs import Component
from dataservice.hashing import Draws
from dataservice.transforms.base import Transform
from dataservice.transforms.policies import OPERATIONS, RandAugment, TrivialAugmentWide
from dataservice_client.errors import ConfigError, LimitExceeded

PICTURE = Image.fromarray(np.random.default_rng(0).integers(40, 220, (9, 12, 3), np.uint8)).resize((80, 61))
IMAGE = np.asarray(PICTURE)


@pytest.fixture
def build(context):
    return lambda name, **args: Transform.build(Bound(Component(type=name, args=args), context))


def pillows(operation, shear, shift, degrees, factor, bits, threshold):
    """What torchvision asks of Pillow for each operation."""
    inverse = {
        "Identity": (1, 0, 0, 0, 1, 0),
        "ShearX": (1, shear, 0, 0, 1, 0),
        "ShearY": (1, 0, 0, shear, 1, 0),
        "TranslateX": (1, 0, -shift[0], 0, 1, 0),
        "TranslateY": (1, 0, 0, 0, 1, -shift[1]),
    }
    if operation in inverse:
        return PICTURE.transform(PICTURE.size, Image.Transform.AFFINE, inverse[operation])
    if operation == "Rotate":
        return PICTURE.rotate(degrees)
    if hasattr(ImageEnhance, operation):
        return getattr(ImageEnhance, operation)(PICTURE).enhance(factor)
    return getattr(ImageOps, operation.lower())(
        PICTURE, *{"Posterize": [bits], "Solarize": [threshold]}.get(operation, [])
    )


@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize(
    ("policy", "strength", "amounts"),
    [
        (RandAugment(), 9 / 30, (0.09, (10, 8), 9, 1.27, 7, 178.5)),
        (TrivialAugmentWide(), -0.7, (-0.693, (-22, -22), -94.5, 0.307, 4, 76.5)),
    ],
)
def test_each_operation_has_torchvisions_amount(operation, policy, strength, amounts):
    error = abs(policy.apply(IMAGE, operation, strength) - np.asarray(pillows(operation, *amounts), float))
    assert (error > 1).mean() < 0.01


def test_operations_and_directions_are_equally_likely():
    policy = RandAugment(num_ops=1)
    seen = Counter(policy(IMAGE, Draws(key)).tobytes() for key in range(2800))
    expected = Counter(policy.apply(IMAGE, name, strength).tobytes() for name in OPERATIONS for strength in (0.3, -0.3))
    assert len(expected) == 23
    assert seen == pytest.approx({image: 100 * share for image, share in expected.items()}, rel=0.35)


@pytest.mark.parametrize("image", [IMAGE[..., 0], IMAGE[..., :1], IMAGE[:1, :1], IMAGE[::-1, ::-2]])
@pytest.mark.parametrize("name", ["RandAugment", "TrivialAugmentWide"])
def test_any_uint8_image_keeps_its_shape(build, name, image):
    policy = build(name, interpolation="bicubic", fill=128)
    results = [policy((image, 1), Draws(key)) for key in range(100)]
    assert {(result.shape, result.dtype.name, label) for result, label in results} == {(image.shape, "uint8", 1)}


def test_boxes_follow_a_policys_shift():
    moved = RandAugment().apply({"image": IMAGE, "boxes": np.array([[1, 2, 3, 4]])}, "TranslateX", 0.3)
    assert moved["boxes"].tolist() == [[11, 2, 13, 4]]


def test_random_apply_does_all_of_its_transforms_or_none(build):
    maybe = build("RandomApply", transforms=[{"type": "Grayscale"}, {"type": "ToTensor"}], p=0.25)
    shapes = Counter(maybe(IMAGE, Draws(key)).shape for key in range(1000))
    assert shapes == pytest.approx({(1, 61, 80): 250, (61, 80, 3): 750}, abs=45)


def test_random_apply_may_follow_to_tensor_when_its_transforms_may(build):
    assert not build("RandomApply", transforms=[{"type": "RandomErasing"}]).needs_channels_last
    assert build("RandomApply", transforms=[{"type": "Grayscale"}]).needs_channels_last


def test_bad_policies_fail_when_the_spec_is_opened(build):
    with pytest.raises(ConfigError, match="less than num_magnitude_bins=31"):
        build("RandAugment", magnitude=31)
    with pytest.raises(ConfigError, match="Grayscale"):
        build("RandomApply", transforms=[{"type": "Greyscale"}])
    inner = {"type": "RandomApply", "args": {"transforms": [{"type": "Grayscale"}] * 40}}
    with pytest.raises(LimitExceeded, match="RandomApply"):
        build("RandomApply", transforms=[inner, inner])
