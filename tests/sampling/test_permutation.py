import math
import tracemalloc
from collections import Counter

import numpy as np
import pytest

from dataservice import hashing
from dataservice.sampling.permutation import Passes, permute_each


def assert_uniform(counts):
    """Chi-square, two-sided, at five standard deviations. The keys are fixed, so this never flickers."""
    counts = np.asarray(counts, float).ravel()
    statistic, freedom = ((counts - counts.mean()) ** 2).sum() / counts.mean(), len(counts) - 1
    assert abs(statistic - freedom) < 5 * math.sqrt(2 * freedom) + 5


@pytest.mark.parametrize("size", [1, 2, 3, 100, 4096, 4097, 65_537, 250_000])
def test_each_pass_is_a_permutation_however_it_is_read(size):
    passes = Passes(7, size)
    together = passes.at(np.arange(3 * size)).reshape(3, size)
    for number, values in enumerate(together):
        assert np.array_equal(np.sort(values), np.arange(size))
        assert np.array_equal(passes.at(np.arange(size), number * size), values)
    assert np.array_equal(passes.first(np.arange(size)), together[0])
    assert size < 100 or (together[0] != together[1]).mean() > 0.9


@pytest.mark.parametrize("size", [2, 3, 4, 5])
def test_every_order_of_a_tiny_dataset_is_as_likely(size):
    counts = Counter(map(tuple, Passes(1, size).at(np.arange(size * 24_000)).reshape(-1, size).tolist()))
    assert len(counts) == math.factorial(size)
    assert_uniform(list(counts.values()))


@pytest.mark.parametrize("size", [2, 3, 4, 5, 6])
def test_every_order_of_a_tiny_class_is_as_likely(size):
    keys = hashing.derive(3, np.arange(24_000)).repeat(size)
    orders = permute_each(keys, np.full(len(keys), size), np.arange(len(keys)) % size).reshape(-1, size)
    counts = Counter(map(tuple, orders.tolist()))
    assert len(counts) == math.factorial(size)
    assert_uniform(list(counts.values()))


def test_classes_of_many_sizes_are_permuted_in_one_call():
    sizes = np.arange(1, 80)
    values = np.concatenate([np.arange(size) for size in sizes])
    moved = permute_each(hashing.derive(5, sizes.repeat(sizes)), sizes.repeat(sizes), values)
    assert np.array_equal(np.concatenate([np.sort(part) for part in np.split(moved, sizes.cumsum())]), values)


@pytest.mark.parametrize("size", [4097, 10_007, 10**6, 10**9, 10**13])
@pytest.mark.parametrize("apart", [1, 66])
def test_two_positions_land_anywhere_and_independently(size, apart):
    starts = np.arange(60_000) * size
    first, second = (Passes(2, size).at(starts + position) for position in (0, apart))
    assert_uniform(np.histogram2d(first, second, 16, [[0, size]] * 2)[0])
    assert_uniform(np.bincount((first - second) % size % 64))


@pytest.mark.parametrize("size", [50_000, 10**9])
def test_one_shuffle_keeps_no_trace_of_position_or_neighbour(size):
    values = Passes(9, size).first(np.arange(50_000))
    assert_uniform(np.histogram2d(np.arange(50_000), values, 24, [[0, 50_000], [0, size]])[0])
    assert_uniform(np.histogram2d(values[:-1], values[1:], 24, [[0, size]] * 2)[0])
    assert_uniform(np.bincount(values[:-1] % 16 * 16 + values[1:] % 16))


@pytest.mark.parametrize("size", [10**9, 1 << 62])
def test_the_end_of_a_huge_epoch_needs_no_large_array(size, plan):
    tracemalloc.start()
    try:
        indices = plan(size, shuffle=True).indices(3, np.arange(size - 1000, size))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 4 << 20
    assert len(set(indices.tolist())) == 1000
    assert 0 <= indices.min() < size // 50 < size - size // 50 < indices.max() < size
