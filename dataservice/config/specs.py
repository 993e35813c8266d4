"""What users write: components, loaders, pools and whole configs."""

import difflib
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, StringConstraints, ValidationError, model_validator

from dataservice import limits
from dataservice.hashing import digest
from dataservice_client.errors import ConfigError

Name = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9_][A-Za-z0-9_.-]*$", max_length=128)]
Tail = Literal["exact", "pad", "uneven"]
M = TypeVar("M", bound=BaseModel)


def unknown(what: str, name: object, known: Iterable[str]) -> str:
    """Say that `name` is unknown, and what was probably meant."""
    choices = sorted(known)
    name = str(name)[:200]
    if nearest := difflib.get_close_matches(name, choices, n=1):
        return f"unknown {what} {name!r}; did you mean {nearest[0]!r}?"
    return f"unknown {what} {name!r}; " + (f"choose from {', '.join(choices[:40])}" if choices else "there are none")


def explain(errors: Iterable[Mapping[str, Any]], *within: str) -> str:
    """Turn pydantic's errors into one line that names each field and its cause."""
    causes = []
    for error in list(errors)[:5]:
        # A union adds its members' type names to the path; users never wrote those.
        path = ".".join(str(part) for part in (*within, *error["loc"]) if "[" not in str(part))
        cause = error["msg"].removeprefix("Value error, ")
        if isinstance(error.get("input"), str | int | float) and error["type"] != "value_error":
            cause += f", not {str(error['input'])[:80]!r}"
        causes.append(f"{path}: {cause}" if path else cause)
    return "; ".join(dict.fromkeys(causes))


def parse(model: type[M], value: Any, *within: str) -> M:
    try:
        return model.model_validate(value)
    except ValidationError as error:
        raise ConfigError(explain(error.errors(), *within)) from None


class Spec(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    @classmethod
    def _normalise(cls, value: Any) -> Any:
        return value

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, value: Any) -> Any:
        value = cls._normalise(value)
        if isinstance(value, Mapping):
            for name in value:
                if name not in cls.model_fields:
                    raise ValueError(unknown("key", name, cls.model_fields))
        return value


def _abridge(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _abridge(item) for name, item in value.items()}
    if not isinstance(value, list):
        return value
    numbers = len(value) > 64 and {int, float}.issuperset(map(type, value))
    return {"digest": digest(value)} if numbers else [_abridge(item) for item in value]


class Component(Spec):
    """`{type, args}`. Also written `{_target_: type, **args}`, or as the bare type."""

    type: str = Field(min_length=1, max_length=1024)
    args: dict[str, Any] | list[Any] = Field(default={}, description="Keywords; a list is one positional argument.")

    def abridged(self) -> Any:
        """Return it as JSON with long lists of numbers digested, once: each stream that opens is identified by this."""
        if "_abridged" not in vars(self):
            vars(self)["_abridged"] = {"type": self.type, "args": _abridge(self.args)}
        return vars(self)["_abridged"]

    @classmethod
    def _normalise(cls, value: Any) -> Any:
        if isinstance(value, str):
            return {"type": value}
        if isinstance(value, Mapping) and "_target_" in value:
            args = {name: arg for name, arg in value.items() if name not in ("_target_", "_recursive_", "_convert_")}
            return {"type": value["_target_"], "args": args}
        if isinstance(value, Mapping) and value.get("args", {}) is None:
            return {**value, "args": {}}
        return value


class PackSpec(Spec):
    """Joins tokenised documents into rows of one length."""

    length: int = Field(ge=1, le=1 << 24)
    overlong: Literal["error", "truncate", "split", "drop"] = "error"
    pad_id: int = Field(default=0, ge=0, lt=1 << 31)


class LoaderOptions(Spec):
    """How batches are made from a dataset. A client may override any of these."""

    batch_size: int | None = Field(default=1, ge=1, le=limits.BATCH_SIZE, description="Per rank; null for no batching.")
    shuffle: bool = False
    seed: int = Field(default=0, ge=-(1 << 63), lt=1 << 64)
    sampler: Component | None = None
    batch_sampler: Component | None = None
    transforms: list[Component] = Field(default=[], max_length=limits.TRANSFORMS)
    pack: PackSpec | None = None
    collate_fn: Component | None = None
    batch_transforms: list[Component] = Field(default=[], max_length=limits.TRANSFORMS)
    drop_last: bool = False
    tail: Tail = "exact"
    distributed: bool = True
    on_error: Literal["raise", "skip"] = "raise"
    max_skipped: int = Field(default=100, ge=0, le=1 << 62)
    worker_init_fn: Component | None = None
    pool: Name = "default"


class LoaderSpec(LoaderOptions):
    dataset: Name


class PoolSpec(Spec):
    workers: int | None = Field(default=None, ge=1, le=limits.WORKERS, description="Default: the usable CPUs.")
    deadline: float = Field(default=60, gt=0, le=1e9, description="Seconds that one sample may take.")


class Config(Spec):
    datasets: dict[Name, Component] = {}
    loaders: dict[Name, LoaderSpec] = {}
    pools: dict[Name, PoolSpec] = {}
    components: dict[Name, Component] = Field(default={}, description="The operator's code that clients may name.")

    @model_validator(mode="after")
    def _check_references(self) -> Self:
        for name, loader in self.loaders.items():
            if loader.dataset not in self.datasets:
                raise ValueError(f"loaders.{name}.dataset: {unknown('dataset', loader.dataset, self.datasets)}")
            if loader.pool not in (pools := {"default", *self.pools}):
                raise ValueError(f"loaders.{name}.pool: {unknown('pool', loader.pool, pools)}")
        return self
