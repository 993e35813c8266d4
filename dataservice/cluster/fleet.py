"""Keeps a number of replicas on a Ray cluster. Ray places and restarts them; this tells them of one another."""

import contextlib
import logging
import math
import os
import signal
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dataservice.cluster import shipping
from dataservice.config.files import Loaded
from dataservice_client.errors import ConfigError, Conflict, NotFound, Unavailable

try:
    import ray
except ImportError as error:
    raise ConfigError("--ray needs Ray: pip install ray") from error

from dataservice.cluster.replica import PACKED, Launch, Replica, State

log = logging.getLogger(__name__)

_NAME = "dataservice"
_CHECK_SECONDS, _GATHER_SECONDS = 0.5, 30.0
_MOST_DEFAULT_WORKERS = 8


class Wish:
    """A named actor, where `resize` leaves the number of replicas for `run` to find."""

    replicas: int | None = None

    def set(self, replicas: int) -> None:
        self.replicas = replicas

    def get(self) -> int | None:
        return self.replicas


@dataclass
class _Watched:
    """An actor and the call that it has yet to answer. One on a dead node must not hold up the others."""

    actor: Any
    call: Any = None
    url: str | None = None
    peers: int = 0

    def answer(self, ask: Callable[[Any], Any]) -> Any:
        """Return the answer to the last call if it has come, and then make the next."""
        if self.call is not None and not ray.wait([self.call], timeout=0)[0]:
            return None
        call, self.call = self.call, ask(self.actor)
        return None if call is None else ray.get(call)


class _Fleet:
    def __init__(self, launch: Launch, count: int, say: Callable[[str], None]) -> None:
        self._launch, self.count, self._say = launch, count, say
        try:
            self._wish = _Watched(ray.remote(Wish).options(name=launch.name, num_cpus=0, max_restarts=-1).remote())
        except ValueError as error:
            raise Conflict(f"this cluster already runs {launch.name!r}; choose another --replica-name") from error
        self._kind = ray.remote(Replica).options(num_cpus=launch.workers, max_restarts=-1, scheduling_strategy="SPREAD")
        self._replicas: list[_Watched] = []
        self._ever_ready = False

    @property
    def urls(self) -> list[str]:
        return [replica.url for replica in self._replicas if replica.url]

    @property
    def acquainted(self) -> bool:
        """Whether some replicas are ready, and each of them can tell a client of the rest."""
        return bool(self.urls) and all(each.peers == len(self.urls) for each in self._replicas if each.url)

    def tend(self) -> None:
        with contextlib.suppress(ray.exceptions.RayError):
            self.count = self._wish.answer(lambda wish: wish.get.remote()) or self.count
        while len(self._replicas) > self.count:
            ray.kill(self._replicas.pop().actor)
            self._say(f"replica {len(self._replicas)} was removed")
        while len(self._replicas) < self.count:
            self._replicas.append(_Watched(self._kind.remote(self._launch, len(self._replicas))))
        for number, replica in enumerate(self._replicas):
            if state := self._check(number, replica):
                self._note(number, replica, state)

    def _check(self, number: int, replica: _Watched) -> State | None:
        try:
            state: State | None = replica.answer(lambda actor: actor.check.remote(self.urls))
        except ray.exceptions.ActorUnavailableError:  # Ray is restarting it.
            return State()
        except ray.exceptions.RayError as error:
            ray.kill(replica.actor)
            replica.actor, replica.call = self._kind.remote(self._launch, number), None
            return State(failure=str(error))
        return state

    def _note(self, number: int, replica: _Watched, state: State) -> None:
        if state.failure and not self._ever_ready:
            raise ConfigError(f"replica {number} did not start: {state.failure}")
        if state.failure:
            log.error("a replica failed, and will be started again", extra={"replica": number, "cause": state.failure})
        if state.url and state.url != replica.url:
            self._ever_ready = True
            self._say(f"replica {number} serves {state.url}")
        replica.url, replica.peers = state.url, state.peers


@contextlib.contextmanager
def _connected(address: str, **options: Any) -> Iterator[None]:
    try:
        ray.init(address, namespace=_NAME, logging_level=logging.ERROR, **options)
    except (ConnectionError, ValueError) as error:
        raise Unavailable(f"cannot join the Ray cluster at {address!r}: {error}") from error
    try:
        yield
    finally:
        ray.shutdown()


def _default_workers(replicas: int) -> int:
    """As many as let the replicas fit the smallest node when they are spread evenly."""
    cpus = [int(node["Resources"]["CPU"]) for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
    fitting = min(cpus) // math.ceil(replicas / len(cpus)) if cpus else _MOST_DEFAULT_WORKERS
    return max(1, min(_MOST_DEFAULT_WORKERS, fitting))


def _portable(flags: dict[str, Any]) -> dict[str, Any]:
    """Leave out what the packed config holds already, and make paths mean the same from any directory."""
    kept = {name: value for name, value in flags.items() if name not in ("target", "overrides")}
    kept["data_roots"] = [root if "://" in root else os.path.abspath(root) for root in kept.get("data_roots", ())]
    return {name: value.absolute() if isinstance(value, Path) else value for name, value in kept.items()}


def run(
    address: str,
    replicas: int,
    loaded: Loaded,
    flags: dict[str, Any],
    say: Callable[[str], None],
    on_ready: Callable[[list[str]], None],
) -> None:
    """Serve until SIGTERM or SIGINT. The replicas end with this process."""
    with tempfile.TemporaryDirectory() as folder:
        shipping.pack(loaded, Path(folder, PACKED))
        with _connected(address, runtime_env={"working_dir": folder}):
            stop = threading.Event()
            for number in (signal.SIGTERM, signal.SIGINT):
                signal.signal(number, lambda *_: stop.set())
            workers = flags.get("workers") or _default_workers(replicas)
            launch = Launch(flags.get("replica_name", _NAME), workers, loaded.folders, loaded.base, _portable(flags))
            fleet, began, announced = _Fleet(launch, replicas, say), time.monotonic(), False
            while not stop.is_set():
                fleet.tend()
                # A cluster with too few CPUs serves with the replicas that fit.
                enough = len(fleet.urls) == fleet.count or time.monotonic() - began > _GATHER_SECONDS
                if enough and fleet.acquainted and not announced:
                    on_ready(fleet.urls)
                    announced = True
                time.sleep(_CHECK_SECONDS)


def resize(address: str, name: str | None, replicas: int) -> None:
    with _connected(address, log_to_driver=False):
        try:
            wish = ray.get_actor(name or _NAME)
        except ValueError as error:
            raise NotFound(f"no `dataservice serve --ray` named {name or _NAME!r} runs on this cluster") from error
        ray.get(wish.set.remote(replicas))
