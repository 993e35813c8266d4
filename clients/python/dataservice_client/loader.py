"""`DataLoaderClient`: an ordinary iterable loader whose batches come from a server."""

import json
import operator
import os
import weakref
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from . import ranks
from .cursor import Cursor, Position, from_state, to_state
from .endpoint import Endpoint, default_token
from .errors import ConfigError
from .frameworks import FRAMEWORKS, Delivery, delivery
from .iteration import BatchInfo, Iteration
from .receiver import Receiver, Stream
from .replicas import Servers
from .stats import Stats
from .transports import TRANSPORTS
from .transports.base import Dial

DEFAULT_TIMEOUT = 300.0
FIRST_CONTACT = 10.0


def _plain(value: Any) -> Any:
    for method in ("to_spec", "tolist"):
        if hasattr(value, method):
            return getattr(value, method)()
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Sequence) and not isinstance(value, bytes):
        return list(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    raise ConfigError(
        f"a server takes specs, not objects such as {value!r}; register your code under `components` in its config, "
        "or use dataservice.DataLoader"
    )


def _choose(name: str, value: str, choices: Sequence[str]) -> str:
    if value not in choices:
        raise ConfigError(f"{name}={value!r} is not one of {', '.join(choices)}")
    return value


def _close_all(streams: set[Stream]) -> None:
    while streams:
        streams.pop().close()


class BaseLoader:
    """Epochs, resume and delivery. A subclass says how to reach a server."""

    def __init__(
        self,
        name: str,
        options: Mapping[str, Any],
        *,
        rank: int | None,
        world_size: int | None,
        framework: str,
        device: Any,
        timeout: float | None,
        prefetch: int | None,
    ) -> None:
        if device not in (None, "cpu") and framework == "numpy":
            raise ConfigError(f"device={device!r} needs a framework that has devices, such as framework='torch'")
        if (timeout is not None and not timeout > 0) or (prefetch is not None and prefetch < 0):
            raise ConfigError(f"timeout={timeout} must be above 0, and prefetch={prefetch} at least 0")
        self._name, self._options = name, options
        self._place = ranks.Place(rank, world_size)
        self._framework, self._device = _choose("framework", framework, FRAMEWORKS), device
        self._timeouts = timeout or DEFAULT_TIMEOUT, timeout or FIRST_CONTACT
        self._prefetch = None if prefetch is None else max(1, prefetch)
        self._cursor = Cursor()
        self._facts: dict[str, Any] = {}
        self._info: BatchInfo | None = None
        self.stats = Stats()
        self._detach()

    def _detach(self) -> None:
        self._delivery: Delivery | None = None
        self._parked: tuple[Stream, int] | None = None  # A stream that has run on into the epoch with that number.
        self._streams: set[Stream] = set()
        weakref.finalize(self, _close_all, self._streams)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_delivery", "_parked", "_streams")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._detach()

    def _dial(self) -> Dial:
        raise NotImplementedError

    def _stream(self, request: dict[str, Any], delivery: Delivery) -> Stream:
        if request["epochs"] != 0:
            self._place.check_same_order(self._known)
        return Receiver(self._dial(), request, delivery, self.stats, self._prefetch)

    def _new_delivery(self) -> Delivery:
        return delivery(self._framework, self._device)

    def _locate(self) -> None:
        """Forget what was learned while this process seemed to be the only rank, if it no longer is."""
        if self._place.moved():
            self.close()
            self._facts = {}
            self._cursor.peeked = False

    def _open(self, start: Position, epochs: int | None) -> Stream:
        rank, world_size = self._place.found
        if epochs != 0:  # Not sooner: the script may yet choose its device.
            self._delivery = self._delivery or self._new_delivery()
        request = {
            "loader": self._name,
            "options": self._options,
            "rank": rank,
            "world_size": world_size,
            "epoch": start.epoch,
            "offset": start.offset,
            "epochs": epochs,
            "fingerprint": self._facts.get("fingerprint"),
            "finish": "client",
            "heartbeat": min(1.0, max(0.05, self._timeouts[0] / 15)),
        }
        stream = self._stream(request, self._delivery or Delivery())
        self._streams.add(stream)
        return stream

    def _release(self, stream: Stream) -> None:
        self._streams.discard(stream)
        stream.close()

    def _known(self) -> dict[str, Any]:
        """Return what the server says about this loader, asking if it has not said yet."""
        self._locate()
        if not self._facts:
            stream = self._open(Position(), epochs=0)
            try:
                self._facts = stream.take(*self._timeouts).info
            finally:
                self._release(stream)
        return self._facts

    @property
    def info(self) -> BatchInfo:
        if self._info is None:
            raise AttributeError("`info` describes the batch just delivered, and there has been none yet")
        return self._info

    @property
    def sampler(self) -> Any:
        """Where training code looks for `set_epoch`."""
        return _Epochs(self)

    def __len__(self) -> int:
        """The number of batches that this rank gets in a whole epoch."""
        steps: int | None = self._known()["steps"]
        if steps is None:
            raise TypeError("this loader has no length: its sampler or dataset is endless, or has no __len__")
        return steps

    def __bool__(self) -> bool:
        return True

    def set_epoch(self, epoch: int) -> None:
        """Select the next iteration's epoch. A loaded offset that lies in it is kept."""
        if not 0 <= operator.index(epoch) < 1 << 62:
            raise ConfigError(f"epoch={epoch} is out of range; epochs count from 0")
        self._cursor.select(operator.index(epoch))

    def state_dict(self) -> dict[str, Any]:
        """Return small JSON, the same on every rank, that resumes after the last batch delivered."""
        return to_state(self._cursor.position, self._known())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._cursor.load(from_state(state, self._known()))

    def __iter__(self) -> Iterator[Any]:
        return Iteration(self)

    def __call__(self) -> Iterator[Any]:
        return iter(self)

    def __aiter__(self) -> AsyncIterator[Any]:
        return Iteration(self)

    def close(self) -> None:
        """End this loader's streams. Its position stays, and iterating again opens a new one."""
        self._parked = None
        _close_all(self._streams)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()


@dataclass
class _Epochs:
    loader: BaseLoader

    def set_epoch(self, epoch: int) -> None:
        self.loader.set_epoch(epoch)


class DataLoaderClient(BaseLoader):
    """Iterates over the batches of the loader or dataset `name` on a server, or on several replicas.

    `options` override the named loader's spec: `batch_size`, `shuffle`, `seed`, `sampler`, `batch_sampler`,
    `transforms`, `collate_fn`, `batch_transforms`, `drop_last`, `tail`, `distributed`, `on_error` and the rest.
    docs/client.md describes them all. Nothing is contacted until first use.
    """

    def __init__(
        self,
        url: str | Sequence[str],
        name: str,
        *,
        rank: int | None = None,
        world_size: int | None = None,
        transport: str = "auto",
        framework: str = "numpy",
        device: Any = None,
        token: str | None = None,
        ca_file: str | None = None,
        timeout: float | None = None,
        prefetch: int | None = None,
        **options: Any,
    ) -> None:
        urls = [url] if isinstance(url, str) else list(url)
        if not urls:
            raise ConfigError("the list of server URLs is empty")
        endpoints = [Endpoint(url, default_token(token), ca_file) for url in urls]
        self._servers = Servers(endpoints, _choose("transport", transport, TRANSPORTS))
        super().__init__(
            name,
            json.loads(json.dumps(options, default=_plain)),
            rank=rank,
            world_size=world_size,
            framework=framework,
            device=device,
            timeout=timeout,
            prefetch=prefetch,
        )

    def _dial(self) -> Dial:
        return self._servers

    def __repr__(self) -> str:
        return f"DataLoaderClient({str(self._servers)!r}, {self._name!r})"
