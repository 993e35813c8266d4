import numpy as np
import pytest

from dataservice import hashing
from dataservice.sampling.bucketing import LengthBucketSampler
from dataservice.sampling.samplers import SubsetSampler
from dataservice_client.errors import ConfigError


def lengths_of(count):
    return (hashing.derive(1, np.arange(count)) % np.uint64(1000)).astype(np.uint16)


@pytest.mark.parametrize("count", [0, 1, 31, 32, 2049, 70_001])
def test_every_sample_comes_once(count, plan, order):
    assert sorted(order(plan(count, LengthBucketSampler(32), lengths=lengths_of(count)), 4)) == list(range(count))


def test_all_ranks_get_similar_lengths_in_a_step_and_steps_come_in_no_order(plan, batches):
    lengths = lengths_of(5 * 2048 + 1500)
    ranks = [plan(len(lengths), LengthBucketSampler(32), None, r, 4, lengths=lengths, batch_size=8) for r in range(4)]
    steps = lengths[np.concatenate([batches(made)[:-1] for made in ranks], axis=1)]
    assert np.ptp(steps, axis=1).max() < 50
    means = steps.mean(axis=1)
    assert abs(np.corrcoef(means[:-1], means[1:])[0, 1]) < 0.2


def test_without_shuffle_each_window_is_sorted_longest_first():
    assert list(LengthBucketSampler(2, 4, False, lengths=[1, 9, 0, 5, 2, 7])) == [1, 3, 0, 2, 5, 4]


def test_a_child_chooses_the_samples():
    assert list(LengthBucketSampler(shuffle=False, lengths=[1, 9, 0, 5], child=SubsetSampler([2, 3, 0]))) == [3, 0, 2]


def test_bad_sizes_are_refused(plan):
    with pytest.raises(ConfigError, match="multiple of group_size"):
        LengthBucketSampler(32, 100)
    with pytest.raises(ConfigError, match="2 lengths for 3 samples"):
        plan(3, LengthBucketSampler(lengths=[1, 2]))
