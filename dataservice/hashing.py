"""Randomness and identity from names and counters.

Stored checkpoints depend on these exact values, so they are our own arithmetic, pinned by golden vectors, and
not a library's generator.
"""

import hashlib
import json
from typing import Any

import numpy as np
from numpy.typing import NDArray

Keys = NDArray[np.uint64]
Indices = NDArray[np.int64]

_GAMMA, _FIRST, _SECOND = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB  # SplitMix64
_MASK = (1 << 64) - 1
_U = {value: np.uint64(value) for value in (_GAMMA, _FIRST, _SECOND, 1, 11, 27, 30, 31)}


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return [value.dtype.str, value.shape, hashlib.sha256(np.ascontiguousarray(value).data).hexdigest()]
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, bytes):
        return hashlib.sha256(value).hexdigest()
    raise TypeError(f"{type(value).__name__} has no stable digest")


def digest(*parts: Any) -> str:
    """Return 32 hex digits that identify JSON values, bytes and arrays, on any machine."""
    text = json.dumps(parts, sort_keys=True, separators=(",", ":"), default=_plain)
    return hashlib.blake2b(text.encode(), digest_size=16).hexdigest()


def key(*parts: Any) -> int:
    """Hash seeds and names together into one 64-bit key."""
    return int(digest(*parts)[:16], 16)


def derive(keys: Keys | int, counters: NDArray[Any] | int) -> Keys:
    """Return the key numbered `counters` under `keys`. The two broadcast, and at least one is an array."""
    steps = np.add(np.asarray(counters).astype(np.uint64, copy=False), _U[1])
    mixed: Keys = np.add(np.multiply(steps, _U[_GAMMA]), np.asarray(keys, np.uint64))
    mixed ^= mixed >> _U[30]
    mixed *= _U[_FIRST]
    mixed ^= mixed >> _U[27]
    mixed *= _U[_SECOND]
    mixed ^= mixed >> _U[31]
    return mixed


def unit(keys: Keys) -> NDArray[np.float64]:
    """Map keys evenly onto [0, 1)."""
    return (keys >> _U[11]) * 2.0**-53


def uniform(keys: Keys, count: int) -> NDArray[np.float64]:
    """Return the first `count` draws in [0, 1) of each key, shaped (len(keys), count)."""
    return unit(derive(keys[:, None], np.arange(count, dtype=np.uint64)))


class Draws:
    """The draws of one key, one at a time: the same values as a row of `uniform`."""

    __slots__ = ("_state",)

    def __init__(self, key: int) -> None:
        self._state = key

    def key(self) -> int:
        self._state = mixed = (self._state + _GAMMA) & _MASK
        mixed = (mixed ^ mixed >> 30) * _FIRST & _MASK
        mixed = (mixed ^ mixed >> 27) * _SECOND & _MASK
        return mixed ^ mixed >> 31

    def uniform(self, low: float = 0.0, high: float = 1.0) -> float:
        return low + (high - low) * ((self.key() >> 11) * 2.0**-53)

    def integer(self, bound: int) -> int:
        """Return an integer from 0 up to, not including, `bound`."""
        return self.key() * bound >> 64
