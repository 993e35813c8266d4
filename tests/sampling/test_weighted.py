import numpy as np
import pytest

from dataservice.sampling.weighted import WeightedRandomSampler
from dataservice_client.errors import ConfigError


def test_weights_past_two_to_the_24_are_drawn_in_proportion(plan):
    weights = np.zeros((1 << 24) + 10)
    weights[-10:] = np.arange(1, 11)
    drawn = plan(len(weights), WeightedRandomSampler(weights)).indices(0, np.arange(110_000))
    assert drawn.min() == 1 << 24
    assert np.allclose(np.bincount(drawn - (1 << 24)), 2000 * np.arange(1, 11), rtol=0.08)


def test_inverse_weights_balance_the_classes_on_every_rank(plan, batches):
    labels = (np.arange(8000) % 100 == 0).astype(int)
    sampler = WeightedRandomSampler(1 / np.bincount(labels)[labels])
    for rank in range(4):
        assert labels[batches(plan(8000, sampler, None, rank, 4, batch_size=20))].mean() == pytest.approx(0.5, abs=0.04)


def test_without_replacement_each_draw_is_in_proportion_among_those_left():
    sampler = WeightedRandomSampler([1, 0, 3, 6], replacement=False)
    epochs = np.array([list(sampler) for _ in range(2000)])
    assert (np.sort(epochs) == [0, 2, 3]).all()
    assert np.allclose(np.bincount(epochs[:, 0]) / 2000, [0.1, 0, 0.3, 0.6], atol=0.035)
    assert (epochs[epochs[:, 0] == 3, 1] == 2).mean() == pytest.approx(0.75, abs=0.04)


@pytest.mark.parametrize("weight", [1e308, 5e-324])
@pytest.mark.parametrize("replacement", [False, True])
def test_extreme_weights_neither_overflow_nor_vanish(weight, replacement):
    sampler = WeightedRandomSampler([weight, 0, weight], 1, replacement)
    assert {index for _ in range(30) for index in sampler} == {0, 2}


@pytest.mark.parametrize(
    "weights", [[1, float("nan")], [1, float("inf")], [1, -1], [0, 0], [], [[1, 2]], [1, None], {}]
)
def test_bad_weights_are_refused(weights, plan):
    with pytest.raises(ConfigError, match="weights"):
        plan(2, {"type": "WeightedRandomSampler", "args": {"weights": weights}})
