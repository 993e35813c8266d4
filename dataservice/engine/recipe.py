"""What the server tells workers, and what they tell it back. Plain data: the server itself opens no dataset."""

import pickle
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple, Self

from pydantic import Field, model_validator

from dataservice import limits
from dataservice.config import live
from dataservice.config.code import Code
from dataservice.config.context import Bound, Context
from dataservice.config.specs import Component, LoaderOptions, Name, Spec
from dataservice.hashing import digest
from dataservice.sampling.dealing import Dealing

_COUNT = Field(default=0, ge=0, lt=1 << 62)


class Share(Spec):
    """One replica's part of a stream that a client spreads over several."""

    by: Literal["rows", "steps"]
    weights: dict[Name, float] = Field(min_length=1, max_length=1024)
    replica: Name

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.replica not in self.weights or not all(1e-6 <= weight <= 1e6 for weight in self.weights.values()):
            raise ValueError("weights must include `replica`, and lie between 1e-6 and 1e6")
        return self


class StreamRequest(Spec):
    """A loader, a place among the ranks, and a cursor: all that a stream depends on."""

    loader: str = Field(max_length=128, description="The name of a loader or of a dataset.", examples=["demo"])
    options: LoaderOptions = Field(default=LoaderOptions(), description="Those given override the loader's.")
    rank: int = _COUNT
    world_size: int = Field(default=1, ge=1, le=limits.WORLD_SIZE)
    epoch: int = _COUNT
    offset: int = _COUNT
    epochs: int | None = Field(default=1, ge=0, lt=1 << 62, description="How many epochs to send; null for no end.")
    fingerprint: str | None = Field(default=None, description="Refuse the stream unless the data has this one.")
    version: str | None = Field(default=None, description="Continue on this version of the dataset.")
    finish: Literal["server", "client"] = Field(default="server", description="Who runs ToTensor and what follows.")
    heartbeat: float | None = Field(default=None, ge=0.05, le=3600, description="Seconds between `beat` frames.")
    share: Share | None = None

    @model_validator(mode="after")
    def _check_rank(self) -> Self:
        if self.rank >= self.world_size:
            raise ValueError(f"rank={self.rank} is not in a world_size of {self.world_size}; ranks count from 0")
        return self


@dataclass(frozen=True)
class Dataset:
    """One version of a dataset, opened."""

    name: str
    source: bytes = field(repr=False)
    code: Code = field(repr=False)
    fingerprint: str
    version: str
    length: int | None
    classes: list[str] | None
    histogram: dict[str, int] | None
    seconds: float

    @cached_property
    def edition(self) -> str:
        """What pins a stream: the version of the data, and of the user's code."""
        return digest(self.version, self.code.version)


@dataclass(frozen=True)
class Recipe:
    """All that a worker needs to make any batch of one rank."""

    dataset: Dataset
    options: LoaderOptions
    contexts: dict[str, Context]
    """For each option, the context of whoever wrote it."""
    rank: int = 0
    world_size: int = 1
    defer: bool = False
    """Whether the client finishes batches."""
    objects: bool = False
    """Whether batches may hold any picklable object: only between a program and its private server."""
    share: Share | None = None

    @classmethod
    def of(
        cls,
        dataset: Dataset,
        options: LoaderOptions,
        contexts: dict[str, Context],
        request: StreamRequest,
        *,
        objects: bool = False,
    ) -> Self:
        rank, world_size = (request.rank, request.world_size) if options.distributed else (0, 1)
        return cls(dataset, options, contexts, rank, world_size, request.finish == "client", objects, request.share)

    def bound(self, option: str) -> list[Bound]:
        value: Component | list[Component] | None = getattr(self.options, option)
        components = value if isinstance(value, list) else [value] if value else []
        return [Bound(component, self.contexts[option]) for component in components]

    @cached_property
    def _options(self) -> dict[str, Any]:
        options = {name: _plain(value) for name, value in self.options}
        registered = self.contexts["transforms"].components
        written = repr(options) if registered else ""
        return options | {
            "components": {name: _plain(each) for name, each in registered.items() if repr(name) in written}
        }

    @cached_property
    def spec(self) -> str:
        """Identifies the loader on any server."""
        return digest(live.portable({**self._options, "pool": None}))

    @cached_property
    def program(self) -> str:
        """Identifies what turns rows into batches here, which does not depend on the order."""
        options = {name: value for name, value in self._options.items() if name not in _ORDER}
        trust = {name: [context.trusted, str(context.base)] for name, context in self.contexts.items()}
        data = self.dataset.name, self.dataset.edition
        return digest(data, options, trust, self.options.batch_size is None, self.defer)

    @cached_property
    def key(self) -> str:
        return digest(self.program, self._options, self.rank, self.world_size, _plain(self.share))

    @cached_property
    def pickled(self) -> bytes:
        return pickle.dumps(self)


_ORDER = ("batch_size", "shuffle", "seed", "sampler", "batch_sampler", "drop_last", "tail", "distributed", "pool")


def _plain(value: Any) -> Any:
    if isinstance(value, Component):
        return value.abridged()
    if isinstance(value, Spec):
        return dict(value)
    return [_plain(item) for item in value] if isinstance(value, list) else value


@dataclass(frozen=True)
class Outline:
    """What planning needs to know of a loader."""

    dealing: Dealing
    length: int | None
    spooled: bool
    pull_size: int
    start: int
    facts: dict[str, Any]
    """What the client is told."""
    divisible: bool = False
    """Whether other workers can assist with a batch."""


class Piece(NamedTuple):
    """One rank's batch: the positions `start` to `stop` of the step from `offset` to `end`."""

    epoch: int
    offset: int
    end: int
    last: bool
    start: int
    stop: int
    items: list[Any] | None = None
    """What a spooled order has at those positions."""


class Pulled(NamedTuple):
    items: list[Any]
    length: int | None
    """The epoch's length, once its end has been reached."""
    head: list[Any]
    """Then also its first items, which pad the last step."""


class Made(NamedTuple):
    """A task's result. Frame i lies from `edges[i]` to `edges[i + 1]` in its slot."""

    edges: list[int]
    samples: list[int]
    counts: dict[str, float]
    skipped: list[dict[str, Any]]
    error: dict[str, Any] | None
    """Why the frames stop short."""
