"""Which replicas one stream may use: finds them, checks that they agree, and tries again those that failed."""

import contextlib
import hashlib
import logging
import random
import threading
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from .addresses import Addresses
from .buffers import Buffers
from .endpoint import Endpoint
from .errors import Conflict, DataServiceError, DatasetChanged, StorageError, Unavailable, WorkerError, from_json
from .frames import Frame
from .transports.http import HttpConnection

log = logging.getLogger(__name__)

HEARTBEAT = 0.2
"""Asked of replicas that others can stand in for. Five missed beats count as a death."""
OUTAGES = (OSError, Unavailable)
_MUST_AGREE = {"fingerprint": "dataset fingerprint", "build": "library build", "spec": "loader spec", "order": "order"}
_LOOK_SECONDS = 3.0
_RETRY_SECONDS, _REFUSED_SECONDS, _LONGEST_REST = 1.0, 10.0, 120.0
_SILENT_GRACE, _OPENING_GRACE = 1.0, 10.0
_jitter = random.SystemRandom()


@dataclass(eq=False)
class Replica:
    endpoint: Endpoint
    given: bool
    facts: dict[str, Any] | None = None
    """Its `open` frame, while it may be used."""
    version: str | None = None
    """Its own version of the dataset, which it must keep to for the whole stream."""
    error: Exception | None = None
    asking: bool = False
    opening: bool = False
    """Whether it has answered that it is at work on opening the loader."""
    retry_at: float = 0.0
    joined_at: float = 0.0
    strikes: int = 0


def _difference(replica: Replica, facts: dict[str, Any], agreed: dict[str, Any]) -> DataServiceError | None:
    for name, what in _MUST_AGREE.items():
        if facts.get(name) != agreed[name]:
            kind = DatasetChanged if name == "fingerprint" else Conflict
            return kind(
                f"the replica {replica.endpoint} has the {what} {facts.get(name)!r}, but {agreed['server']} has "
                f"{agreed[name]!r}; replicas need the same data, config and libraries to give the same batches"
            )
    return None


def _in_background(work: Callable[..., None], *arguments: Any) -> None:
    threading.Thread(target=work, args=arguments, name="dataservice-scout", daemon=True).start()


class Roster:
    """A lone server is simply used. Several are each asked for their `open` frame first, on short-lived threads."""

    def __init__(self, addresses: Addresses, request: dict[str, Any]) -> None:
        self._addresses, self._request = addresses, dict(request)
        self._replicas: dict[Endpoint, Replica] = {}
        self._listed: list[Replica] = []
        self._agreed: dict[str, Any] | None = None
        self._changed = threading.Condition()
        self._looking = False
        self._look_at = self._tick_at = 0.0
        self._answered_at: float | None = None
        self._beat: Frame | None = None
        self.active = True
        self.generation = 0
        """Grows whenever `members` may have changed."""

    def members(self) -> dict[str, Replica]:
        """Return the usable replicas, each process once, under names that every rank arrives at."""
        with self._changed:
            unique: dict[Any, tuple[str, Replica]] = {}
            for replica in self._usable():
                facts = replica.facts or {}
                unique.setdefault(facts.get("instance", replica), (str(facts.get("replica")), replica))
        uses = Counter(name for name, _ in unique.values())
        labels = {name if uses[name] == 1 else f"{name} {each.endpoint}": each for name, each in unique.values()}
        return {hashlib.sha256(label.encode()).hexdigest()[:12]: each for label, each in labels.items()}

    def _usable(self) -> list[Replica]:
        return [replica for replica in self._replicas.values() if replica.facts is not None]

    def _list(self) -> None:
        places = self._addresses.resolve()
        with self._changed:
            self._listed = [self._replicas.setdefault(place, Replica(place, given)) for place, given in places.items()]

    def call(self) -> Replica | None:
        """Return the server if there is only one. Otherwise ask all that are not in use, and await `gathered`."""
        self._list()
        with self._changed:
            self._answered_at, self._look_at = None, time.monotonic() + _LOOK_SECONDS
            if len({*self._listed, *self._usable()}) == 1:
                if not self._usable():
                    self._agreed = None  # A lone server may come back upgraded.
                return self._listed[0]
            for replica in self._listed:
                if replica.facts is None:
                    self._ask(replica)
        return None

    def gathered(self) -> bool:
        """Wait a moment for the replicas to answer, and say whether to begin. Raises if none can serve."""
        with self._changed:
            if not self._changed.wait_for(self._all_heard, HEARTBEAT):
                return False
            first = self._addresses.agreed is None
            errors = {replica: replica.error for replica in self._listed if replica.error and replica.facts is None}
            for replica, error in errors.items():
                if first and replica.given and not isinstance(error, (*OUTAGES, StorageError, WorkerError)):
                    raise error
            if not self._usable():
                if not any(isinstance(error, OUTAGES) for error in errors.values()):
                    raise next(iter(errors.values()))
                raise ConnectionError("; ".join(f"{replica.endpoint}: {error}" for replica, error in errors.items()))
            if self._agreed is None:
                self._settle(strict=first)
            return True

    def beat(self) -> Frame | None:
        """Return a beat, if a replica has sent one since the last call."""
        beat, self._beat = self._beat, None
        return beat

    def _all_heard(self) -> bool:
        """Beginning without one would fill the others' caches with its samples, so it gets a little time."""
        awaited = [replica for replica in self._listed if replica.asking and replica.facts is None]
        if not self._usable():
            return not awaited and not self._looking
        self._answered_at = self._answered_at or time.monotonic()
        graces = [
            _OPENING_GRACE if replica.opening else 0 if replica.endpoint in self._addresses.silent else _SILENT_GRACE
            for replica in awaited
        ]
        return time.monotonic() - self._answered_at >= max([*graces, _SILENT_GRACE if self._looking else 0])

    def _settle(self, *, strict: bool) -> None:
        """Choose what all must agree on. At first contact, nothing says which of the given servers is right."""
        answers, before = {each: each.facts or {} for each in self._usable()}, self._addresses.agreed
        familiar = [each for each, facts in answers.items() if before and not _difference(each, facts, before)]
        model = [*familiar, *answers][0]
        agreed = {"server": str(model.endpoint), **{name: answers[model].get(name) for name in _MUST_AGREE}}
        for replica, facts in answers.items():
            if error := _difference(replica, facts, agreed):
                if strict and replica.given:
                    raise error
                self._set_aside(replica, error, _REFUSED_SECONDS)
        self._agreed = self._addresses.agreed = agreed

    def request_for(self, replica: Replica, request: dict[str, Any], **changes: Any) -> dict[str, Any]:
        """Return a stream's request as one replica should see it."""
        plain = {name: value for name, value in request.items() if name != "roster"}
        return {**plain, "version": replica.version, **changes}

    def admit(self, replica: Replica, facts: dict[str, Any], *, alone: bool = False) -> bool:
        """Take in a replica's `open` frame, or raise if it disagrees. Say whether it names new peers."""
        with self._changed:
            if self._agreed and (error := _difference(replica, facts, self._agreed)):
                raise error
            if replica.facts is None or replica.facts.get("instance") != facts.get("instance"):
                self.generation += 1
                replica.joined_at = time.monotonic()
            replica.facts, replica.error, replica.version = facts, None, replica.version or facts["version"]
            self._addresses.silent.discard(replica.endpoint)
            if alone and self._agreed is None:
                self._settle(strict=False)
            return self._addresses.learn(replica.endpoint, facts)

    def drop(self, replica: Replica, error: Exception) -> None:
        """Stop using a replica. One that fails again soon after each return rests longer each time."""
        with self._changed:
            replica.strikes = replica.strikes + 1 if time.monotonic() - replica.joined_at < 60 else 1
            rest = min(_LONGEST_REST, _RETRY_SECONDS * 2 ** min(replica.strikes - 1, 10))
            instance = replica.facts and replica.facts.get("instance")
            for each in {replica, *(e for e in self._usable() if e.facts and e.facts.get("instance") == instance)}:
                self._set_aside(each, error, rest)

    def _set_aside(self, replica: Replica, error: Exception, seconds: float) -> None:
        news = replica.facts is not None if isinstance(error, OUTAGES) else type(error) is not type(replica.error)
        if news and self._agreed and len(self._listed) > 1:
            log.warning("not using the replica %s: %s", replica.endpoint, error)
        self.generation += replica.facts is not None
        replica.facts, replica.error, replica.retry_at = None, error, time.monotonic() + seconds
        self._addresses.silent.add(replica.endpoint)

    def tick(self) -> None:
        """Look for new replicas, and for those that have come back, when it is time. This never waits."""
        now = time.monotonic()
        if now < self._tick_at:
            return
        self._tick_at = now + HEARTBEAT
        with self._changed:
            for replica in self._listed:
                if replica.facts is None and now >= replica.retry_at:
                    self._ask(replica)
            if self._addresses.may_change and now >= self._look_at:
                self._look_at = now + _LOOK_SECONDS
                self._look()
                if tellers := [each for each in self._usable() if each.facts and each.facts.get("peers")]:
                    self._ask(_jitter.choice(tellers))

    def _look(self) -> None:
        def look() -> None:
            known = set(self._replicas)
            try:
                self._list()
            finally:
                with self._changed:
                    self._looking = False
                    for replica in self._listed:
                        if replica.endpoint not in known:
                            self._ask(replica)
                    self._changed.notify_all()

        if not self._looking:
            self._looking = True
            _in_background(look)

    def _ask(self, replica: Replica) -> None:
        if not replica.asking:
            replica.asking, replica.opening = True, False
            _in_background(self._probe, replica)

    def _probe(self, replica: Replica) -> None:
        in_use = replica.facts is not None
        try:
            facts = self._open_frame(replica)
            with self._changed:
                # An answer from before it was dropped must not bring it back.
                if not (in_use and replica.facts is None) and self.admit(replica, facts):
                    self._look()
        except Exception as error:
            with self._changed:
                if replica.facts is None and not in_use:  # One that is in use is judged by its stream.
                    self._set_aside(replica, error, _RETRY_SECONDS if isinstance(error, OUTAGES) else _REFUSED_SECONDS)
        finally:
            with self._changed:
                replica.asking = False
                self._changed.notify_all()

    def _open_frame(self, replica: Replica) -> dict[str, Any]:
        request = self.request_for(replica, self._request, epochs=0, heartbeat=HEARTBEAT)
        with contextlib.closing(HttpConnection(replica.endpoint, request, 5 * self._request["heartbeat"])) as stream:
            while self.active:
                frame = stream.read_frame(Buffers())
                if frame.kind == "error":
                    raise from_json(frame.info)
                if frame.kind == "open":
                    return frame.info
                replica.opening = True
                self._beat = frame if frame.info.get("progress") else self._beat or frame
        raise ConnectionError("the stream was closed")
