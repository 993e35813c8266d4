"""Gaussian noise that is a function of one key, at the cost of a copy."""

import functools
import math
from statistics import NormalDist

import numpy as np

from .wire import Array

_BITS = 16
_ODD = np.uint64(0xD6E8FEB86659FD93)


def _scattered(key: int, count: int) -> Array:
    values: Array = (np.arange(1, count + 1, dtype=np.uint64) * _ODD + np.uint64(key)) * _ODD
    values ^= values >> np.uint64(32)
    values *= _ODD
    return values


@functools.cache
def _table() -> Array:
    """The normal distribution's quantiles in a fixed, scrambled order, twice over so that a run may wrap around."""
    size, quantile = 1 << _BITS, NormalDist().inv_cdf
    quantiles = np.array([quantile((rank + 0.5) / size) for rank in range(size)], np.float32)
    return np.tile(quantiles[np.argsort(_scattered(0, size), kind="stable")], 2)


def noise(key: int, shape: tuple[int, ...]) -> Array:
    """Return standard normal float32 values: short runs of the table, each from a place that the key picks."""
    count = math.prod(shape)
    run = min(shape[-1], 64)
    runs = np.ndarray((1 << _BITS, run), np.float32, _table(), strides=(4, 4))
    starts = (_scattered(key, -(-count // run)) >> np.uint64(64 - _BITS)).astype(np.intp)
    values: Array = runs[starts].reshape(-1)[:count].reshape(shape)
    return values
