"""Where a stream's time goes, and what to change."""

from collections.abc import Mapping
from dataclasses import dataclass, field

_WORK = ("read", "decode", "transform", "queue")
_ADVICE = {
    "read": "Reading samples is the bottleneck: add workers, speed up the storage or the dataset's code, or cache it.",
    "decode": "Decoding is the bottleneck: raise --cache-size or set --cache-dir to decode once, or add workers.",
    "transform": "Transforms are the bottleneck: add workers, or put deterministic steps first to have them cached.",
    "queue": "Other streams are using the workers: add workers, or give this loader a pool of its own.",
    "network": "Moving batches is the bottleneck: run on the server's host, keep images uint8, or add replicas.",
    "consumer": "The loader keeps up: the trainer is the bottleneck, so there is nothing to change here.",
}


def time_split(server: Mapping[str, float], wait: float, consumer: float, finishing: float = 0) -> dict[str, float]:
    """Divide a trainer's wall-clock seconds among their causes.

    The part of `wait` during which the server was itself waiting for workers is divided as the workers' time was.
    What remains went on finishing batches in the client, and on the network.
    """
    starved = min(wait, server.get("starved", 0.0))
    work = sum(server.get(name, 0.0) for name in _WORK)
    split = {name: starved * server.get(name, 0.0) / work if work else 0.0 for name in _WORK}
    split["transform"] += min(finishing, wait - starved)
    return {**split, "network": max(0.0, wait - sum(split.values())), "consumer": consumer}


def bottleneck(split: Mapping[str, float]) -> str:
    if split["consumer"] >= 0.9 * sum(split.values()):
        return "consumer"
    return max((name for name in split if name != "consumer"), key=split.__getitem__)


def verdict(split: Mapping[str, float]) -> str:
    return _ADVICE[bottleneck(split)]


@dataclass
class Stats:
    """Totals over a loader's life."""

    batches: int = 0
    samples: int = 0
    bytes: int = 0
    skipped: int = 0
    reconnects: int = 0
    transport: str | None = None
    wait_seconds: float = 0.0
    """How long the trainer waited for data."""
    consumer_seconds: float = 0.0
    """How long the trainer held batches before it asked for the next."""
    finish_seconds: float = 0.0
    server: dict[str, float] = field(default_factory=dict, repr=False)
    """The servers' own counters: worker seconds, and cache `hits` and `misses`."""

    @property
    def split(self) -> dict[str, float]:
        """The trainer's seconds by cause: read, decode, transform, queue, network and consumer."""
        return time_split(self.server, self.wait_seconds, self.consumer_seconds, self.finish_seconds)

    @property
    def bottleneck(self) -> str:
        return bottleneck(self.split)

    @property
    def verdict(self) -> str:
        return verdict(self.split)

    def add_server(self, counts: Mapping[str, float]) -> None:
        self.server = {name: self.server.get(name, 0) + counts.get(name, 0) for name in {*self.server, *counts}}

    def __str__(self) -> str:
        split = self.split
        total = sum(split.values()) or 1.0
        shares = ", ".join(f"{name} {seconds / total:.0%}" for name, seconds in split.items())
        return f"{self.batches} batches, {self.wait_seconds:.2f} s spent waiting ({shares}). {self.verdict}"
