"""Random permutations that can be read at any position, with no array of their own size."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dataservice import hashing
from dataservice.hashing import Indices, Keys

_SORTED = 1 << 12
"""Up to this size a permutation sorts hashes, which is exactly uniform. Above it, it is a Feistel network."""
_ROUNDS = 6
_TINY_ROUNDS = 24
"""A network over a handful of values needs many more rounds to come close to uniform."""
_TABULATED_SIDE = 1 << 17
_CHUNK = 1 << 10

Shift = Callable[[int, Indices, Indices | slice], NDArray[np.signedinteger[Any]]]


def below(keys: Keys, bound: Indices | int) -> Indices:
    """Map keys evenly onto the integers from 0 up to, not including, `bound`."""
    return (keys % np.asarray(bound).astype(np.uint64)).astype(np.int64)


def _grid(size: int) -> tuple[int, int]:
    """Return the sides of a near square with at least `size` cells. Two odd sides would give only even permutations."""
    width = (math.isqrt(size) + 1) & ~1
    return -(-size // width), width


def _feistel(
    values: Indices, size: Indices | int, grid: Indices | tuple[int, int], shift: Shift, rounds: int
) -> Indices:
    """Lay the values on a grid, and rotate its rows and its columns in turn. `size` and `grid` may be per value."""

    def walk(values: Indices, which: Indices | slice) -> Indices:
        height, width = grid if isinstance(grid, tuple) else grid[:, which]
        row, column = np.divmod(values, width)
        for turn in range(0, rounds, 2):
            row += shift(turn, column, which)
            row %= height
            column += shift(turn + 1, row, which)
            column %= width
        cells: Indices = row * width + column
        return cells

    result = walk(values, slice(None))
    # A value that lands on a spare cell walks on along its cycle, which keeps the map one to one.
    while len(spare := (result >= size).nonzero()[0]):
        result[spare] = walk(result[spare], spare)
    return result


def _shifts(keys: Keys | int, turn: int, lines: Indices) -> Indices:
    return (hashing.derive(keys, lines + (turn << 32)) >> np.uint64(2)).view(np.int64)


def _keyed(keys: Keys) -> Shift:
    return lambda turn, lines, which: _shifts(keys[which], turn, lines)


def permute_each(keys: Keys, sizes: Indices, values: Indices) -> Indices:
    """Return where each value goes in a permutation with its own key and size."""
    width = (np.sqrt(sizes).astype(np.int64) + 1) & ~1
    return _feistel(values, sizes, np.stack([-(-sizes // width), width]), _keyed(keys), _TINY_ROUNDS)


def _sorted(keys: Keys, size: int) -> Indices:
    """Return one permutation a key, shaped (len(keys), size). The hashes under one key never tie."""
    return np.argsort(hashing.derive(keys[:, None], np.arange(size)), axis=1)


def _permutation(key: int, size: int) -> Callable[[Indices], Indices]:
    if size <= _SORTED:
        return _sorted(np.array([key], np.uint64), size)[0].take  # type: ignore[no-any-return]
    grid = _grid(size)
    if max(grid) > _TABULATED_SIDE:
        return lambda values: _feistel(values, size, grid, lambda turn, lines, _: _shifts(key, turn, lines), _ROUNDS)
    lines = np.arange(max(grid))
    tables = [(_shifts(key, turn, lines) % grid[turn % 2]).astype(np.int32) for turn in range(_ROUNDS)]
    return lambda values: _feistel(values, size, grid, lambda turn, lines, _: tables[turn].take(lines), _ROUNDS)


def _pass_keys(key: int, first: int, later: Indices | None = None) -> Keys:
    numbers = np.zeros(1, np.uint64) if later is None else later.astype(np.uint64)
    return hashing.derive(key, numbers + np.uint64(first % (1 << 64)))


class Passes:
    """Endless passes over the integers below `size`, each in a new order."""

    def __init__(self, key: int, size: int) -> None:
        self._key, self._size = key, size
        self._pass = functools.lru_cache(2)(lambda number: _permutation(int(_pass_keys(key, number)[0]), size))

    def first(self, positions: Indices) -> Indices:
        """Return the values at positions that all lie in the first pass."""
        return self._pass(0)(positions)

    def at(self, positions: Indices, start: int = 0) -> Indices:
        """Return the values at `positions`, which count from `start`."""
        if not len(positions):
            return positions
        first, start = divmod(start, self._size)
        later, values = np.divmod(positions + start, self._size)
        if (later == later[0]).all():
            return self._pass(first + int(later[0]))(values)
        if self._size > _SORTED:
            return _feistel(values, self._size, _grid(self._size), _keyed(_pass_keys(self._key, first, later)), _ROUNDS)
        for begin in range(0, len(values), _CHUNK):
            chunk = slice(begin, begin + _CHUNK)
            numbers, which = np.unique(later[chunk], return_inverse=True)
            values[chunk] = _sorted(_pass_keys(self._key, first, numbers), self._size)[which, values[chunk]]
        return values
