"""What every sampler shares: chaining, introspection, and iteration outside a loader."""

import copy
import functools
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np

from dataservice import hashing, limits
from dataservice.config.builtin import BUILTIN
from dataservice.config.context import Bound
from dataservice.config.registry import Part, builtin_name, create
from dataservice.config.specs import Component, parse
from dataservice.sampling.arguments import DATASETS, to_json
from dataservice.sampling.order import HELD, LONGEST, Data, Order, Setting
from dataservice_client.errors import ConfigError, LimitExceeded

Call = tuple[tuple[Any, ...], dict[str, Any]]

_FOR_USERS = "offered to users' samplers"


class Sampler(Part):
    """Chooses the indices of an epoch. A subclass needs only `__iter__`, and may read `self.dataset_size` there.

    With a child, the child runs first and this sampler picks positions in its output.
    """

    kind = "sampler"

    # A user's subclass need not call `__init__`, so every attribute has a default.
    child: "Sampler | None" = None
    num_samples: int | None = None
    dataset_size: int | None = None
    shuffle = False
    arguments: Mapping[str, Any] = {}
    batches = False
    """Whether it yields lists of indices."""
    spooled = False
    """Whether it can only be read from the start."""
    apart: ClassVar[tuple[str, ...]] = ()
    """The arguments that leave the global order as it is."""
    _limit: int | None = None
    _epoch = _seed = 0

    def __init__(self, num_samples: int | None = None, child: "Sampler | None" = None) -> None:
        self.num_samples = self._limit = num_samples
        if child is not None:
            self.add_child(child)

    def add_child(self, sampler: Any) -> None:
        """Make `sampler` run first."""
        name, child = type(self).__name__, self.link(sampler)
        if self.child is not None:
            raise ConfigError(f"{name} already has a child; add the new one to that child")
        if child.batches:
            raise ConfigError(f"{child.name} yields batches, so it cannot be the child of {name}")
        if any(link.original() is self for link in child.links()):
            raise ConfigError(f"{name} cannot be its own child")
        limits.check("the length of a chain of samplers", len(child.links()) + 1, limits.JSON_DEPTH)
        self.child = child

    def get_num_samples(self) -> int | None:
        """Return the least `num_samples` in the chain, or None. This never looks at the data; `len` does."""
        if self.is_custom():
            return self.link(self).get_num_samples()
        found = (self.own_num_samples(), None if self.child is None else self.child.get_num_samples())
        return min((count for count in found if count is not None), default=None)

    def is_shuffled(self) -> bool:
        return self.shuffle is True or (self.child is not None and self.child.is_shuffled())

    def is_sharded(self) -> bool:
        return self.shards() > 1 or (self.child is not None and self.child.is_sharded())

    def set_epoch(self, epoch: int) -> None:
        """Select the epoch of the next `iter`. Without this, each `iter` takes the next epoch."""
        self._epoch = epoch

    def __iter__(self) -> Iterator[Any]:
        self._epoch += 1
        return self.items(self._alone(), self._epoch - 1)

    def __len__(self) -> int:
        length = None if self.is_custom() and not self.arguments else self.count(self._alone())
        if length is None:
            raise TypeError(f"{type(self).__name__} has no length")
        return length

    def __bool__(self) -> bool:
        return True

    def to_spec(self) -> dict[str, Any]:
        """Return the JSON spec that makes this sampler."""
        if self.is_custom() or self.name not in BUILTIN["sampler"]:
            raise self.unsendable()
        args = {name: to_json(value) for name, value in self.arguments.items() if value is not None}
        return {"type": self.name, "args": args if self.child is None else {**args, "child": self.child.to_spec()}}

    def unsendable(self) -> ConfigError:
        return ConfigError(
            f"the sampler {self.name} is your own code, which cannot be sent to a server; register it under "
            "`components` in the server's config and give its name, or use dataservice.DataLoader"
        )

    # Each built-in sampler fills in some of the following.

    @classmethod
    def call(cls, positional: tuple[Any, ...], keywords: dict[str, Any]) -> Call:
        """Rewrite a call to the constructor that is in another library's style."""
        return positional, keywords

    def pick(self, below: Order, setting: Setting, key: int) -> Order:
        """Return the positions of `below` that this sampler takes."""
        raise ConfigError(f"the sampler {self.name} must define __iter__")

    def shards(self, setting: Setting | None = None) -> int:
        """Return into how many shards this link cuts its order, of which it yields one."""
        return 1

    def own_num_samples(self) -> int | None:
        return self.num_samples

    def own_size(self) -> int | None:
        """Return the length of the dataset as the arguments imply it, for use outside a loader."""
        return None

    def count(self, setting: Setting) -> int | None:
        """Return how many items `items` yields, if that is known."""
        order = self.plan(setting)
        return None if order is None else order.length

    def items(self, setting: Setting, epoch: int) -> Iterator[Any]:
        """Yield what `iter` does: indices, or lists of them."""
        return self.stream(setting, epoch)

    # The chain.

    @functools.cached_property
    def name(self) -> str:
        return type(self).__name__

    def is_custom(self) -> bool:
        return type(self).__iter__ is not Sampler.__iter__

    def original(self) -> object:
        """Return the object that the user made."""
        return self

    def links(self) -> list["Sampler"]:
        return [self] if self.child is None else [self, *self.child.links()]

    def is_spooled(self) -> bool:
        return any(link.spooled for link in self.links())

    def plan(self, setting: Setting) -> Order | None:
        """Return the chain's order. If the chain is spooled, only its length is true, and it may be unknown."""
        setting = self.narrow(setting)
        below = Order.plain(setting.size) if self.child is None else self.child.plan(setting)
        return None if below is None else self.over(below, setting)

    def stream(self, setting: Setting, epoch: int) -> Iterator[Any]:
        """Yield the chain's indices for one epoch."""
        setting = self.narrow(setting)
        below = self.below(setting, epoch)
        return self.over(below, setting).walk(epoch)

    def over(self, below: Order, setting: Setting) -> Order:
        return self.pick(below, setting, self.key(setting)).over(below)

    def below(self, setting: Setting, epoch: int) -> Order:
        """Return what this link picks from. A spooled child is read to its end."""
        if self.child is None:
            return Order.plain(setting.size)
        if not self.child.is_spooled() and (order := self.child.plan(setting)):
            return order
        most = HELD + (setting.data.length or 0)
        held = np.fromiter(itertools.islice(self.child.stream(setting, epoch), most + 1), np.int64)
        if len(held) > most:
            raise LimitExceeded(
                f"{self.name} must read all of its child {self.child.name}, which has over {most} items"
            )
        return Order.listed(held)

    def key(self, setting: Setting) -> int:
        seed = self.arguments.get("seed")
        return hashing.key("order", setting.seed if seed is None else seed, len(self.links()))

    def identity(self, setting: Setting) -> Any:
        """Return all in this link that decides the global order."""
        args = {name: value for name, value in self.arguments.items() if name not in (*self.apart, *DATASETS)}
        return [self.name, args, self.narrow(setting).size, self.shards(setting)]

    def narrow(self, setting: Setting) -> Setting:
        """Keep to as many samples as the dataset that the constructor was given has."""
        size = self._given_size()
        if size is not None and size > setting.size:
            raise ConfigError(f"{self.name} was made for {size} samples, but the dataset has {setting.size}")
        return setting if size is None else replace(setting, size=size)

    def _given_size(self) -> int | None:
        return next((self.arguments[name] for name in DATASETS if self.arguments.get(name) is not None), None)

    def _alone(self) -> Setting:
        links = self.links()
        implied = [size for link in links if (size := link.own_size()) is not None]
        sizes = [*(link._given_size() for link in links), self.dataset_size, min(implied, default=None)]
        size = next((size for size in sizes if size is not None), None)
        if size is None:
            raise ConfigError(f"{self.name} does not know the dataset's length; give it the dataset, or use a loader")
        return Setting(Data(None if size == LONGEST else size), size, self._seed)

    # Building.

    @staticmethod
    def link(made: Any, bound: Bound | None = None, offered: Mapping[str, Any] | None = None) -> "Sampler":
        """Return a built-in sampler as it is, and anything else wrapped."""
        from dataservice.sampling.user import UserSampler

        return made if isinstance(made, Sampler) and not made.is_custom() else UserSampler(made, bound, offered or {})

    @classmethod
    def adopt(cls, made: Any, bound: Bound) -> Self:
        return cls.link(made, bound)  # type: ignore[return-value]

    @classmethod
    def build(cls, bound: Bound, offered: Mapping[str, Any] | None = None) -> Self:
        offered = (offered or {}).get(_FOR_USERS, offered or {})
        component, context = bound.component, bound.context
        if builtin_name("sampler", component.type) and component.type not in context.components:
            # Built-in samplers find the stream's values in their Setting, and only pass the offer on to a child.
            return cls.link(create("sampler", bound, {_FOR_USERS: offered}), bound)  # type: ignore[return-value]
        child = None
        if isinstance(component.args, dict) and "child" in component.args:
            args = dict(component.args)
            child, bound = args.pop("child"), Bound(Component(type=component.type, args=args), context)
        sampler = copy.copy(cls.link(create("sampler", bound, offered), bound, offered))  # It may be a live object.
        if child is not None:
            sampler.add_child(cls.build(Bound(parse(Component, child), context), offered))
        return sampler  # type: ignore[return-value]
