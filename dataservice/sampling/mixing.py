"""The order of a `Mix`: which dataset each position takes, and which of its samples."""

import itertools
from collections.abc import Iterator, Sequence
from fractions import Fraction

import numpy as np

from dataservice import hashing
from dataservice.hashing import Indices
from dataservice.sampling.base import Sampler
from dataservice.sampling.order import Order, Setting
from dataservice.sampling.permutation import Passes

_PRECISION = 1 << 30
"""The largest denominator of a share, small enough that products stay exact in 64 bits."""

Halves = tuple[Fraction, "Tree", "Tree"]
Tree = int | Halves


def _tree(weights: list[tuple[int, Fraction]]) -> Tree:
    """Halve the datasets again and again. Each fork holds the share of its first half."""
    if len(weights) == 1:
        return weights[0][0]
    first, second = weights[: len(weights) // 2], weights[len(weights) // 2 :]
    share = Fraction(sum(weight for _, weight in first), sum(weight for _, weight in weights))
    return share.limit_denominator(_PRECISION), _tree(first), _tree(second)


def _route(tree: Tree, slots: Indices, start: int, counts: Indices) -> Iterator[tuple[int, Indices, int, Indices]]:
    """Yield each dataset with its slots, and how many samples it gave before each: `start` plus `counts`.

    Of the first n positions at a fork, n × share, rounded, go to its first half. So no fork is ever half a sample
    off, and a position needs nothing of those before it. `start` is a Python integer, which no epoch overflows.
    """
    if isinstance(tree, int):
        yield tree, slots, start, counts
    elif len(slots):
        share, first, second = tree
        top, bottom = share.numerator, share.denominator
        taken, carry = divmod(start * top + bottom // 2, bottom)
        rounds, rest = np.divmod(counts, bottom)
        more, left = np.divmod(rest * top + carry, bottom)
        before, chosen = rounds * top + more, left + top >= bottom
        yield from _route(first, slots[chosen], taken, before[chosen])
        yield from _route(second, slots[~chosen], start - taken, (counts - before)[~chosen])


class MixSampler(Sampler):
    """Interleaves joined datasets of `sizes` by weight. The stream runs on from each epoch into the next."""

    def __init__(self, sizes: Sequence[int], weights: Sequence[float], num_samples: int) -> None:
        super().__init__(num_samples)
        self.sizes = list(sizes)
        self.tree = _tree([(number, Fraction(weight)) for number, weight in enumerate(weights) if weight])
        self.arguments = {"sizes": self.sizes, "shares": _shares(self.tree), "num_samples": num_samples}

    def own_size(self) -> int:
        return sum(self.sizes)

    def pick(self, below: Order, setting: Setting, key: int) -> Order:
        length, firsts = self.num_samples or 0, [0, *itertools.accumulate(self.sizes)]
        passes = [Passes(hashing.key(key, number), size) for number, size in enumerate(self.sizes)]

        def at(epoch: int, positions: Indices) -> Indices:
            indices = np.empty(len(positions), np.int64)
            for number, slots, start, counts in _route(self.tree, np.arange(len(positions)), epoch * length, positions):
                size = self.sizes[number]
                rows = passes[number].at(counts, start) if setting.shuffle else (counts + start % size) % size
                indices[slots] = rows + firsts[number]
            return indices

        return Order(length, at)


def _shares(tree: Tree) -> object:
    return tree if isinstance(tree, int) else [str(tree[0]), _shares(tree[1]), _shares(tree[2])]
