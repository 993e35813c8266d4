import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dataservice.config.specs import LoaderOptions
from dataservice.sampling.mixing import MixSampler
from dataservice.sampling.schedule import Data, schedule
from dataservice_client.errors import ConfigError


def mixed(sizes, weights, num_samples, epochs=(0,), shuffle=True):
    data = Data(sum(sizes), sampler=MixSampler(sizes, weights, num_samples))
    made = schedule(LoaderOptions(shuffle=shuffle), None, None, data, 0, 1)
    return np.concatenate([made.indices(epoch, np.arange(num_samples)) for epoch in epochs])


@settings(max_examples=150, deadline=None)
@given(st.lists(st.floats(0, 1e6), min_size=1, max_size=9).filter(any), st.integers(0, 1 << 61))
def test_the_weights_hold_in_every_window(weights, epoch):
    owners = mixed([10] * len(weights), weights, 250, (epoch, epoch + 1)) // 10
    for number, weight in enumerate(weights):
        drift = np.cumsum([0, *((owners == number) - weight / sum(weights))])
        assert np.ptp(drift) <= max(1, math.ceil(math.log2(len(weights)))) + 1e-3
        assert weight or number not in owners


def test_whole_ratios_are_exact_in_every_period():
    owners = mixed([5, 5, 5], [0.5, 0.3, 0.2], 1000) // 5
    assert (np.sort(owners.reshape(-1, 10)) == [0] * 5 + [1] * 3 + [2] * 2).all()


@pytest.mark.parametrize("shuffle", [False, True])
def test_each_datasets_passes_run_on_across_epochs(shuffle):
    stream = mixed([7, 5000], [1, 3], 1111, range(13), shuffle)
    assert np.array_equal(stream, mixed([7, 5000], [1, 3], 1111 * 13, shuffle=shuffle))
    for rows, size in [(stream[stream < 7], 7), (stream[stream >= 7] - 7, 5000)]:
        passes = rows[: len(rows) // size * size].reshape(-1, size)
        assert (np.sort(passes) == np.arange(size)).all()
        assert (passes != passes[0]).any() == shuffle


def test_a_mix_refuses_another_sampler_and_other_weights_are_another_order(plan):
    first, scaled, other = (Data(4, sampler=MixSampler([2, 2], weights, 4)) for weights in ([1, 2], [2, 4], [2, 1]))
    assert plan(first).identity == plan(scaled).identity != plan(other).identity != plan(other, shuffle=True).identity
    with pytest.raises(ConfigError, match="Mix has its own order"):
        plan(first, "RandomSampler")
