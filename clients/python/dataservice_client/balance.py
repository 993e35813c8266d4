"""Measures replicas, and decides how much of a stream each makes. No I/O and no clock."""

import math
import statistics
from collections.abc import Mapping
from dataclasses import dataclass

_LEAST_WEIGHT = 1 / 64
_WORTH_MOVING = 1.3
_REALLY_SLOW = 2.5
_LONGEST_WINDOW = 16.0


@dataclass
class Tally:
    """What one replica did during a window."""

    received: int = 0
    reading: float = 0.0
    """Seconds that the client spent waiting for those samples."""
    starved: float = 0.0
    """Seconds that the replica spent waiting for its workers."""
    made: int = 0
    working: float = 0.0
    """Worker seconds for the samples made, divided by the number of workers."""
    hits: float = 0.0
    misses: float = 0.0

    @property
    def moving(self) -> float:
        return self.reading - self.starved

    def speed(self, *, network: bool) -> float | None:
        """Samples a second. The rate of arrival would not do: the slowest replica sets that for all."""
        if not self.made or not self.working or not self.received:
            return None
        return min(self.made / self.working, self.received / self.moving if network and self.moving > 0 else math.inf)


def _rate(speeds: Mapping[str, float], weights: Mapping[str, float]) -> float:
    return min(speed / weights[name] for name, speed in speeds.items()) * sum(weights[name] for name in speeds)


class Balance:
    """Weights start equal, and change only for a clear gain: each change costs the batches under way."""

    def __init__(self) -> None:
        self._weights: dict[str, float] = {}
        self._proposed: set[str] | None = None
        self._network = False
        self.window = 1.0
        """Seconds to measure for. It doubles with each change, so that noise cannot keep the weights moving."""

    def weights(self, names: Mapping[str, object]) -> dict[str, float]:
        return {name: self._weights.get(name, 1.0) for name in names}

    def judge(self, tallies: Mapping[str, Tally], seconds: float, waited: float, by: str) -> bool:
        """Take in a window of `seconds`, of which the stream `waited` for replicas. Say whether weights changed."""
        current, equal = self.weights(tallies), dict.fromkeys(tallies, 1.0)
        network = any(tally.moving > seconds / 2 for tally in tallies.values()) or (self._network and current != equal)
        speeds = {name: speed for name, tally in tallies.items() if (speed := tally.speed(network=network))}
        if len(speeds) < 2 or (by == "rows" and not _equally_warm(tallies)):
            return False
        wanted = current | (_spare_the_slow(speeds) if by == "rows" else _in_proportion(speeds))
        if len(speeds) == len(tallies) and _rate(speeds, wanted) < 1.15 * _rate(speeds, equal):
            wanted = equal
        elif waited < seconds / 4 or _rate(speeds, wanted) < _WORTH_MOVING * _rate(speeds, current):
            wanted = current
        # By rows, a change also moves samples away from their caches, so it takes two windows that agree.
        before, self._proposed = self._proposed, None if wanted == current else {n for n in wanted if wanted[n] < 1}
        if wanted == current or (by == "rows" and before != self._proposed):
            return False
        self._weights, self._network, self._proposed = wanted, network, None
        self.window = min(2 * self.window, _LONGEST_WINDOW)
        return True


def _equally_warm(tallies: Mapping[str, Tally]) -> bool:
    """A replica that is filling its cache is slow only until it has, and must keep its samples to do so."""
    missed = [tally.misses / total for tally in tallies.values() if (total := tally.hits + tally.misses)]
    return max(missed, default=0) - min(missed, default=0) < 0.25


def _in_proportion(speeds: Mapping[str, float]) -> dict[str, float]:
    return {name: max(_LEAST_WEIGHT, round(speed / max(speeds.values()), 3)) for name, speed in speeds.items()}


def _spare_the_slow(speeds: Mapping[str, float]) -> dict[str, float]:
    """Weights are powers of two, so that ranks, which each measure for themselves, tend to agree on samples' homes."""
    usual = statistics.median_high(speeds.values())
    return {
        name: max(_LEAST_WEIGHT, 2.0 ** round(math.log2(speed / usual))) if speed * _REALLY_SLOW < usual else 1.0
        for name, speed in speeds.items()
    }
