"""Cuts a dataset's indices into disjoint parts."""

from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from dataservice import hashing
from dataservice.hashing import Indices
from dataservice.sampling.by_class import Classes
from dataservice.sampling.permutation import Passes
from dataservice_client.wire import Array


def part_sizes(length: int, ratios: Sequence[float]) -> list[int]:
    """Round each part's share. The first part that has one absorbs the error, as far as it can."""
    exact = [Fraction(str(ratio)) for ratio in ratios]  # As written: 0.15 of 10 is then a tie, as 15 of 100 is.
    total = sum(exact)
    sizes = [round(length * ratio / total) for ratio in exact]
    for part in (part for part, ratio in enumerate(exact) if ratio):
        sizes[part] = max(0, sizes[part] + length - sum(sizes))
    return sizes


def stratified(key: int, labels: Array, sizes: Sequence[int], part: int) -> Indices:
    """Return the sorted indices of one part, which has its share of every class."""
    shuffled = Passes(key, len(labels)).first(np.arange(len(labels)))
    by_class = shuffled[Classes(labels[shuffled]).rows]
    # Spread each part evenly over the row of classes: it then has its exact size, and its share of any stretch.
    places = np.concatenate([(np.arange(size) + 0.5) / max(size, 1) for size in sizes])
    owners = np.repeat(np.arange(len(sizes)), sizes)[np.argsort(places, kind="stable")]
    return np.sort(by_class[owners == part])


def split_key(seed: int) -> int:
    return hashing.key("split", seed)
