import cv2
import numpy as np
import pytest

from dataservice.config.context import Bound
from dataservice.config.specs import Component
from dataservice.hashing import Draws
from dataservice.transforms.base import Transform
from dataservice.transforms.ocr.geometry import EastRandomCropData, IaaAugment, ResizeShortSize
from dataservice_client.errors import ConfigError, LimitExceeded

BOXES = [(40, 30, 90, 50), (150, 100, 200, 130), (230, 40, 280, 60)]


@pytest.fixture
def sample():
    """Each region is painted in a channel of its own, and the last is ignored."""
    image = np.zeros((180, 320, 3), np.uint8)
    for channel, (left, top, right, bottom) in enumerate(BOXES):
        image[top:bottom, left:right, channel] = 255
    image.flags.writeable = False
    polygons = [[[a, b], [c, b], [c, d], [a, d]] for a, b, c, d in BOXES]
    return {"img": image, "text_polys": polygons, "texts": ["0", "1", "2"], "ignore_tags": [False, False, True]}


def augment(*steps):
    return IaaAugment([Component(type=name, args=args) for name, args in steps])


def assert_polygons_lie_on_their_paint(made, tolerance):
    counted = [one for one in zip(made["text_polys"], made["texts"], made["ignore_tags"], strict=True) if not one[2]]
    assert counted
    for polygon, text, _ in counted:
        paint = cv2.moments(made["img"][..., int(text)].astype(np.float32) / 255)
        centre = np.array([paint["m10"], paint["m01"]]) / paint["m00"] + 0.5
        assert centre == pytest.approx(np.mean(polygon, axis=0), abs=tolerance)
        assert paint["m00"] == pytest.approx(cv2.contourArea(np.float32(polygon)), rel=0.06)


def test_flips_are_exact(sample):
    made = augment(("Fliplr", {"p": 1}), ("Flipud", {}))(sample, Draws(0))
    assert np.array_equal(made["img"], sample["img"][::-1, ::-1])
    assert made["text_polys"][0][0] == [320 - 40, 180 - 30]


def test_a_positive_angle_turns_clockwise_on_a_black_canvas(sample):
    square = sample["img"][:, :180]
    assert np.array_equal(augment(("Affine", {"rotate": 90}))(square, Draws(0)), np.rot90(square, -1))
    turned = augment(("Affine", {"rotate": 30}))(np.full((50, 50), 255, np.uint8), Draws(0))
    assert (turned[0, 0], turned[25, 25]) == (0, 255)


def test_resize_takes_a_factor_or_pixels(sample):
    doubled = augment(("Resize", {"size": 2.0}))(sample, Draws(0))["img"]
    assert np.abs(doubled.astype(int) - cv2.resize(sample["img"], (640, 360))).max() <= 1
    assert augment(("Resize", {"size": [64, 64]}))(sample, Draws(0))["img"].shape == (64, 64, 3)
    widths = [augment(("Resize", {"size": [0.5, 3]}))(sample, Draws(key))["img"].shape[1] for key in range(60)]
    assert 160 <= min(widths) < 250 and 850 < max(widths) <= 960


@pytest.mark.parametrize("keep_ratio", [True, False])
def test_polygons_follow_the_pixels_and_no_text_is_cut_by_the_fused_pipeline(sample, keep_ratio):
    fused = IaaAugment().fuse(EastRandomCropData((320, 256), keep_ratio=keep_ratio))
    kept = set()
    for key in range(60):
        made = fused(sample, Draws(key))
        assert made["img"].shape == (256, 320, 3)
        # A region that only touches the crop's edge is kept too, but has no paint.
        inside = [min(np.ptp(np.clip(one, 0, (320, 256)), axis=0)) > 1 for one in made["text_polys"]]
        flags = [flag or not one for flag, one in zip(made["ignore_tags"], inside, strict=True)]
        assert_polygons_lie_on_their_paint({**made, "ignore_tags": flags}, 0.5)
        kept.add(tuple(made["texts"]))
    assert len(kept) > 2


def test_fusing_changes_only_the_resampling(sample):
    first, second = IaaAugment(), EastRandomCropData((160, 160))
    for key in range(10):
        draws = Draws(key)
        apart, fused = second(first(sample, draws), draws), first.fuse(second)(sample, Draws(key))
        assert np.allclose(apart["text_polys"], fused["text_polys"], atol=0.01)
        assert np.abs(apart["img"].astype(int) - fused["img"]).mean() < 2


def test_without_text_that_counts_the_whole_image_lies_at_the_top_left():
    sample = {"img": np.full((100, 200), 9, np.uint8), "text_polys": [], "mask": np.ones((100, 200), np.uint8)}
    made = EastRandomCropData((64, 48))(sample, Draws(0))
    expected = np.pad(np.ones((32, 64), np.uint8), [(0, 16), (0, 0)])
    assert np.array_equal(made["img"], 9 * expected)
    assert np.array_equal(made["mask"], expected)


def test_polygons_that_came_as_an_array_leave_as_one(sample):
    made = IaaAugment()({**sample, "text_polys": np.float32(sample["text_polys"])}, Draws(0))
    assert (made["text_polys"].dtype, made["text_polys"].shape) == (np.float32, (3, 4, 2))


def test_the_short_side_is_only_enlarged(sample):
    assert ResizeShortSize(736)(np.zeros((720, 1280), np.uint8), Draws(0)).shape == (736, 1308)
    assert ResizeShortSize(100)(sample, Draws(0))["img"] is sample["img"]
    assert_polygons_lie_on_their_paint(ResizeShortSize(450)(sample, Draws(0)), 0.1)
    assert ResizeShortSize(450, False)(sample, Draws(0))["text_polys"] == sample["text_polys"]


def test_an_output_past_the_limit_is_refused():
    with pytest.raises(LimitExceeded):
        ResizeShortSize(736)(np.zeros((1, 100), np.uint8), Draws(0))
    with pytest.raises(LimitExceeded):
        augment(("Resize", {"size": 100.0}))(np.zeros((200, 200), np.uint8), Draws(0))


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        ({"type": "FlipLr"}, "did you mean 'Fliplr'"),
        ({"type": "Affine", "args": {"shear": 3}}, "unknown argument 'shear'"),
        ({"type": "Fliplr", "args": {"p": 2}}, "less than or equal to 1"),
        ({"type": "Resize", "args": {"size": [1, 3]}}, "write 3.0"),
        ({"type": "Resize", "args": {"size": float("nan")}}, "Resize.size"),
    ],
)
def test_wrong_steps_are_refused(context, step, cause):
    with pytest.raises(ConfigError, match=cause):
        Transform.build(Bound(Component(type="IaaAugment", args=[step]), context))
