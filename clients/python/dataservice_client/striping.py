"""Which replica makes which step. Server and client both work this out, so neither has to say."""

from collections.abc import Mapping

_GOLDEN = 0x9E3779B97F4A7C15  # 2^64 / φ: its multiples cover [0, 2^64) evenly within any short run.


def step_owner(step: int, weights: Mapping[str, float]) -> str:
    """Return the replica that makes `step`. Each gets steps in proportion to its weight."""
    names = sorted(weights)
    if len(set(weights.values())) == 1:
        return names[step % len(names)]
    point = (step * _GOLDEN % 2**64) / 2**64 * sum(weights[name] for name in names)
    for name in names:
        point -= weights[name]
        if point < 0:
            return name
    return names[-1]
