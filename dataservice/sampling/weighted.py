"""Draws samples in proportion to their weights."""

import functools

import numpy as np

from dataservice import hashing
from dataservice.hashing import Indices
from dataservice.sampling.arguments import Count, Flag, Seed, Weights, checked
from dataservice.sampling.base import Sampler
from dataservice.sampling.order import Order, Setting
from dataservice_client.errors import ConfigError
from dataservice_client.wire import Array


class WeightedRandomSampler(Sampler):
    """Draws sample i in proportion to `weights[i]`. Samples past the last weight, or of weight 0, are never drawn.

    `num_samples` is the epoch's length (0 or null: the dataset's, or without `replacement` every sample of some
    weight). `seed` replaces the loader's.
    """

    shuffle = True

    @checked
    def __init__(
        self,
        weights: Weights,
        num_samples: Count | None = None,
        replacement: Flag = True,
        *,
        seed: Seed | None = None,
        child: Sampler | None = None,
    ) -> None:
        super().__init__(num_samples, child)
        self.weights, self.replacement = np.asarray(weights), replacement

    def own_size(self) -> int | None:
        return len(self.weights) if self.child is None else None

    def pick(self, below: Order, setting: Setting, key: int) -> Order:
        if len(self.weights) > below.length:
            raise ConfigError(f"WeightedRandomSampler has {len(self.weights)} weights for {below.length} samples")
        if self.replacement:
            return Order(self.num_samples or below.length, functools.partial(self._draw, key))
        possible = int(np.count_nonzero(self.weights))
        length = min(self.num_samples or possible, below.length)
        if length > possible:
            raise ConfigError(
                f"WeightedRandomSampler cannot draw {self.num_samples} samples without replacement, as only {possible} "
                "have a weight above 0; lower num_samples or set replacement"
            )
        race = functools.lru_cache(2)(lambda epoch: self._race(hashing.key(key, epoch))[:length].copy())
        return Order(length, lambda epoch, positions: race(epoch).take(positions))

    @functools.cached_property
    def _bounds(self) -> Array:
        """Where each sample's share of [0, 1) ends. The last is exactly 1, so every draw finds a sample."""
        bounds = np.cumsum(self.weights / self.weights.max())
        bounds /= bounds[-1]
        return bounds

    def _draw(self, key: int, epoch: int, positions: Indices) -> Indices:
        return self._bounds.searchsorted(hashing.unit(hashing.derive(hashing.key(key, epoch), positions)), "right")

    def _race(self, key: int) -> Indices:
        """Order the samples by exponential waiting times, which is to draw them one by one without replacement."""
        rows = np.flatnonzero(self.weights)
        with np.errstate(divide="ignore"):
            times = np.log(-np.log1p(-hashing.unit(hashing.derive(key, rows)))) - np.log(self.weights[rows])
        return rows[np.argsort(times, kind="stable")]
