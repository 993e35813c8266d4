"""Where a stream's time goes, and what to change."""

from collections.abc import Mapping
from dataclasses import dataclass, field

_WORK = ("read", "decode", "transform", "queue")
CAUSES = (*_WORK, "network", "consumer")
_RECENT_REPORTS = 5
_ADVICE = {
    "read": "Reading samples is the bottleneck: add workers, speed up the storage or the dataset's code, or cache it.",
    "decode": "Decoding is the bottleneck: add workers, and if this outlasts the first epoch, enlarge the cache.",
    "transform": "Transforms are the bottleneck: add workers, or put deterministic steps first to have them cached.",
    "queue": "Other loaders are using the workers: add workers, or give this loader a pool of its own.",
    "network": "Moving batches is the bottleneck: run on the server's host, keep images uint8, or add replicas.",
    "consumer": "The loader keeps up: the trainer is the bottleneck, so there is nothing to change here.",
}
_FINISHING = "Finishing batches in the client is the bottleneck: pass framework='torch' and a GPU as `device`."
_HANDING_OVER = "The workers keep up, and handing batches over is the limit: keep images uint8, or batch more samples."


def time_split(server: Mapping[str, float], wait: float, consumer: float, finishing: float = 0) -> dict[str, float]:
    """Divide a trainer's wall-clock seconds among their causes.

    The part of `wait` during which the server was itself waiting for workers is divided as the workers' time was.
    What remains went on finishing batches in the client, which counts as a transform, and on the network.
    """
    work = sum(server.get(name, 0.0) for name in _WORK)
    starved = min(wait, server.get("starved", 0.0))
    # Until its first batch is made a stream has no account of its work, and the wait is for the dataset.
    split = {name: starved * (server.get(name, 0.0) / work if work else name == "read") for name in _WORK}
    split["transform"] += _finishing(server, wait, finishing)
    return {**split, "network": max(0.0, wait - sum(split.values())), "consumer": consumer}


def _finishing(server: Mapping[str, float], wait: float, finishing: float) -> float:
    """Return the part of `finishing` that the trainer had to wait for."""
    return max(0.0, min(finishing, wait - server.get("starved", 0.0)))


def bottleneck(split: Mapping[str, float]) -> str:
    """A trainer that waits for less than a tenth of its time is well fed. Otherwise, name the longest wait."""
    if split["consumer"] >= 0.9 * sum(split[name] for name in CAUSES):
        return "consumer"
    longest = max(_WORK, key=split.__getitem__)
    return longest if sum(split[name] for name in _WORK) >= split["network"] else "network"


def verdict(split: Mapping[str, float], transport: str | None = None, finishing: float = 0) -> str:
    """`finishing` is the part of the transforms' seconds that went by in the client."""
    cause = bottleneck(split)
    if cause == "transform" and finishing > split["transform"] / 2:
        return _FINISHING
    return _HANDING_OVER if cause == "network" and transport in ("shared", "inline") else _ADVICE[cause]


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
    startup_seconds: float = 0.0
    """The part of the first wait that went on imports, connecting and opening the dataset. `split` leaves it out."""
    consumer_seconds: float = 0.0
    """How long the trainer held batches before it asked for the next."""
    finish_seconds: float = 0.0
    server: dict[str, float] = field(default_factory=dict, repr=False)
    """The servers' own counters: worker seconds, and cache `hits` and `misses`."""
    _reports: tuple[Mapping[str, float], ...] = field(default=({},), repr=False, compare=False)

    def _totals(self) -> dict[str, float]:
        own = {"consumer": self.consumer_seconds, "finish": self.finish_seconds}
        return {**self.server, **own, "wait": self.wait_seconds - self.startup_seconds}

    def _since(self, before: Mapping[str, float]) -> dict[str, float]:
        """Return the split since the totals were `before`, and under `finish` the client's part of `transform`."""
        spent = {name: max(0.0, value - before.get(name, 0.0)) for name, value in self._totals().items()}
        split = time_split(spent, spent["wait"], spent["consumer"], spent["finish"])
        return {**split, "finish": _finishing(spent, spent["wait"], spent["finish"])}

    @property
    def split(self) -> dict[str, float]:
        """The trainer's seconds by cause: read, decode, transform, queue, network and consumer."""
        return {name: seconds for name, seconds in self._since({}).items() if name in CAUSES}

    @property
    def bottleneck(self) -> str:
        return bottleneck(self.split)

    @property
    def verdict(self) -> str:
        split = self._since({})
        return verdict(split, self.transport, split["finish"])

    def add_server(self, counts: Mapping[str, float]) -> None:
        self.server = {name: self.server.get(name, 0) + counts.get(name, 0) for name in {*self.server, *counts}}

    def add_wait(self, seconds: float) -> None:
        """Count the wait for one batch."""
        if not self.wait_seconds:
            self.startup_seconds = max(0.0, seconds - self.server.get("starved", 0.0))
        self.wait_seconds += seconds

    def report(self) -> dict[str, float]:
        """Return what the server is told: the time since a few reports ago, so that a cold start is soon forgotten."""
        recent = self._since(self._reports[0])
        self._reports = (*self._reports, self._totals())[-_RECENT_REPORTS:]
        return recent

    def __str__(self) -> str:
        split = self.split
        total = sum(split.values()) or 1.0
        shares = ", ".join(f"{name} {seconds / total:.0%}" for name, seconds in split.items())
        return f"{self.batches} batches, {self.wait_seconds:.2f} s spent waiting ({shares}). {self.verdict}"
