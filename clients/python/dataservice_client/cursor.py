"""Where a loader stands, and where its next iteration starts. No I/O."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from .errors import ConfigError, StateMismatch

STATE_VERSION = 1


class Position(NamedTuple):
    """`offset` items of `epoch` have been delivered, over all ranks; `finished` says that no step is left."""

    epoch: int = 0
    offset: int = 0
    finished: bool = False


def to_state(position: Position, facts: Mapping[str, Any]) -> dict[str, Any]:
    state = {"version": STATE_VERSION, "fingerprint": facts["fingerprint"], "order": facts["order"]}
    return {**state, **position._asdict(), **({"world_size": facts["world_size"]} if facts["sharded"] else {})}


def from_state(state: Any, facts: Mapping[str, Any]) -> Position:
    """Return a saved position, if it is one in the order that `facts` describes."""
    if not isinstance(state, Mapping) or "version" not in state:
        raise StateMismatch(f"this is not a loader's state_dict: {str(state)[:200]}")
    if state["version"] != STATE_VERSION:
        raise StateMismatch(f"the state has format version {state['version']!r}; this client reads {STATE_VERSION}")
    if state.get("fingerprint") != facts["fingerprint"]:
        raise StateMismatch(
            f"the state was saved on other data: its fingerprint is {state.get('fingerprint')}, "
            f"but the dataset {facts['dataset']!r} has {facts['fingerprint']}"
        )
    if facts["sharded"] and state.get("world_size", facts["world_size"]) != facts["world_size"]:
        raise StateMismatch(
            f"this sampler shards itself, so its state resumes only on the world size {state['world_size']}, "
            f"not {facts['world_size']}"
        )
    if state.get("order") != facts["order"]:
        raise StateMismatch("the state was saved in another order: the seed, shuffle or sampler differs")
    position = Position(*(state.get(name) for name in Position._fields))  # type: ignore[arg-type]
    if tuple(map(type, position)) != (int, int, bool) or min(position) < 0:
        raise StateMismatch(f"the state is damaged: {position}")
    return position


class Cursor:
    def __init__(self) -> None:
        self.position = Position()
        self._start: Position | None = self.position  # None once an iteration has used it up.
        self._loaded: Position | None = None
        self.peeked = False

    def select(self, epoch: int) -> None:
        loaded = self._loaded
        self.position = self._start = loaded if loaded and loaded.epoch == epoch else Position(epoch)
        self.peeked = False

    def load(self, position: Position) -> None:
        self.position = self._loaded = position
        self._start = Position(position.epoch + 1) if position.finished else position
        self.peeked = False

    def check_in_step(self, facts: Mapping[str, Any]) -> None:
        if self.peeked and facts["shuffled"] and facts["world_size"] > 1 and not facts["endless"]:
            raise ConfigError(
                "the last iteration stopped at its first batch, as next(iter(loader)) does, and used up its epoch, so "
                "this rank may now be an epoch ahead of the others; call loader.set_epoch(epoch) before iterating"
            )

    def start(self, *, endless: bool) -> Position:
        return self._start or (self.position if endless else Position(self.position.epoch + 1))

    def move(self, position: Position, *, first: bool) -> None:
        """Record a delivery, or the end of an epoch."""
        self.position = position
        self.peeked = first and not position.finished
        if first:
            self._start = self._loaded = None
