import numpy as np
import pytest
import torch

from dataservice.config.context import Bound
from dataservice.config.specs import Component
from dataservice.hashing import Draws
from dataservice.transforms.base import BatchTransform
from dataservice.transforms.mixing import CutMix, Mixup, beta
from dataservice_client.errors import ConfigError, LimitExceeded
from dataservice_client.finish import finish


def one_hot_batch(count, height=20, width=30):
    """Sample i has the label i, and is white in channel i alone."""
    return np.eye(count, dtype=np.float32)[..., None, None] * np.ones((height, width), np.float32), np.arange(count)


@pytest.mark.parametrize("alpha", [0.05, 0.2, 0.8, 1, 8])
def test_beta_draws_have_numpys_distribution(alpha):
    draws = Draws(3)
    ours, theirs = [beta(alpha, draws) for _ in range(4000)], np.random.default_rng(0).beta(alpha, alpha, 100_000)
    for point in (1e-6, 0.01, 0.1, 0.3, 0.45, 0.5, 0.7, 0.9, 0.99):
        assert np.less(ours, point).mean() == pytest.approx((theirs < point).mean(), abs=0.03)


def test_a_vanishing_alpha_gives_one_image_or_the_other():
    assert {beta(5e-324, Draws(key)) for key in range(50)} == {0, 1}


@pytest.mark.parametrize("count", [1, 2, 5, 8])
@pytest.mark.parametrize("mode", ["batch", "pair", "elem"])
@pytest.mark.parametrize("args", [{}, {"mixup_alpha": 0.8, "prob": 0.7}, {"cutmix_minmax": (0.2, 0.8)}])
def test_labels_weigh_each_sample_by_its_share_of_the_pixels(count, mode, args):
    batch, mixing = one_hot_batch(count), CutMix(mode=mode, label_smoothing=0, num_classes=count, **args)
    for key in range(10):
        images, labels = finish(batch, [mixing.step(batch, Draws(key))])
        np.testing.assert_allclose(labels, images.mean(axis=(2, 3)), atol=1e-5)
        np.testing.assert_allclose(labels.sum(axis=1), 1, atol=1e-6)


@pytest.mark.parametrize(("mode", "distinct"), [("batch", 1), ("pair", 4), ("elem", 8)])
def test_the_mode_says_who_shares_a_draw(mode, distinct):
    own = Mixup(mode=mode).step(one_hot_batch(8), Draws(0))["own"]
    assert len(set(own)) == distinct and np.array_equal(own, own[::-1]) == (mode != "elem")


def test_prob_and_switch_prob_are_the_chances_of_mixing_and_of_a_box():
    batch = np.zeros((3000, 1, 64, 64), np.uint8), np.zeros(3000, int)
    step = Mixup(cutmix_alpha=1, prob=0.8, switch_prob=0.25, mode="elem").step(batch, Draws(1))
    assert [(step["blend"] > 0).mean(), step["boxes"].any(axis=1).mean()] == pytest.approx([0.6, 0.2], abs=0.03)


def test_without_correct_lam_labels_keep_the_drawn_share():
    step = CutMix(mode="elem", correct_lam=False).step((np.zeros((2000, 1, 20, 20)), np.zeros(2000, int)), Draws(1))
    assert step["own"].mean() == pytest.approx(0.5, abs=0.03)


def test_the_tensors_of_a_users_collate_mix_as_arrays_do():
    arrays = one_hot_batch(4)
    batches = arrays, [torch.tensor(part) for part in arrays]
    expected, found = (finish(batch, [Mixup().step(batch, Draws(0))]) for batch in batches)
    assert np.array_equal(found[0], expected[0]) and np.array_equal(found[1], expected[1])


def test_a_second_mixing_takes_soft_labels_and_does_not_smooth_again():
    images, labels = one_hot_batch(2)
    batch = {"image": images, "label": labels}
    for mixing in (Mixup(num_classes=4), CutMix(num_classes=4)):
        batch = finish(batch, [mixing.step(batch, Draws(0))])
    np.testing.assert_allclose(batch["label"][:, 2:], 0.025, rtol=1e-5)


@pytest.mark.parametrize(
    ("batch", "args", "error", "message"),
    [
        (one_hot_batch(3), {"num_classes": 2}, ConfigError, "a label is 2, outside 0 to 1"),
        (one_hot_batch(3), {"num_classes": 1 << 28}, LimitExceeded, "soft labels"),
        (one_hot_batch(3), {"cutmix_alpha": 0}, ConfigError, "nothing is mixed"),
        (one_hot_batch(3), {"mode": "half"}, ConfigError, "mode"),
        ((np.zeros((2, 9, 9, 3)), np.arange(2)), {}, ConfigError, "C×H×W"),
        ((np.zeros((2, 9)), np.arange(2)), {}, ConfigError, "cannot cut a box"),
        ((np.zeros((2, 3, 9, 9)), ["a", "b"]), {}, ConfigError, "labels in one array"),
        ({"image": np.zeros((2, 3, 9, 9))}, {}, ConfigError, "'label'"),
    ],
)
def test_what_cannot_be_mixed_is_refused(context, batch, args, error, message):
    with pytest.raises(error, match=message):
        BatchTransform.build(Bound(Component(type="CutMix", args=args), context)).step(batch, Draws(0))
