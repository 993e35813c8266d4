"""The arguments of built-in samplers, checked alike in specs and in Python."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence, Sized
from typing import Annotated, Any, TypeVar, cast

import numpy as np
from pydantic import BeforeValidator, Field, PlainValidator, Strict, ValidationError

from dataservice import limits
from dataservice.config.registry import parameters
from dataservice.config.specs import explain
from dataservice.hashing import Indices
from dataservice.sampling.order import LONGEST
from dataservice_client.arrays import as_array
from dataservice_client.errors import ConfigError
from dataservice_client.wire import Array

LINKS = ("child", "sampler")
DATASETS = ("dataset", "data_source")

Init = TypeVar("Init", bound=Callable[..., None])


def _vector(value: Any, kinds: str, what: str) -> Array:
    array = as_array(value)
    if array is None:
        items = value if isinstance(value, list | tuple | range) else [value]
        # NumPy would make every item as wide as the longest text.
        if "U" not in kinds and any(issubclass(kind, str | bytes | list) for kind in set(map(type, items))):
            raise ValueError(f"must be a flat list of {what}")
        array = np.asarray(items)
    if array.ndim > 1 or (array.size and array.dtype.kind not in kinds):
        raise ValueError(f"must be a flat list of {what}")
    return np.atleast_1d(array)


def as_integers(value: Any) -> Indices:
    return _vector(value, "iu", "integers").astype(np.int64, copy=False)


def _as_weights(value: Any) -> Array:
    weights = _vector(value, "iufb", "numbers").astype(np.float64, copy=False)
    if len(bad := np.flatnonzero(~np.isfinite(weights) | (weights < 0))):
        raise ValueError(f"weight {bad[0]} is {weights[bad[0]]}; each must be finite and not negative")
    if not weights.any():
        raise ValueError("at least one weight must be above 0")
    return weights


def _as_length(value: Any) -> int:
    length = len(value) if isinstance(value, Sized) and not isinstance(value, str | Mapping) else _plain(value)
    if type(length) is not int or not 0 <= length <= LONGEST:
        raise ValueError("must be a dataset with a length, or that length")
    return length


def _plain(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else value


Flag = Annotated[bool, Strict(), BeforeValidator(_plain)]
Count = Annotated[int, Field(strict=True, ge=0, le=LONGEST), BeforeValidator(_plain)]
Size = Annotated[int, Field(strict=True, ge=1, le=limits.BATCH_SIZE), BeforeValidator(_plain)]
Rank = Annotated[int, Field(strict=True, ge=0, lt=limits.WORLD_SIZE), BeforeValidator(_plain)]
WorldSize = Annotated[int, Field(strict=True, ge=1, le=limits.WORLD_SIZE), BeforeValidator(_plain)]
Seed = Annotated[int, Field(strict=True, ge=-(1 << 63), lt=1 << 64), BeforeValidator(_plain)]
Length = Annotated[Sized | int, PlainValidator(_as_length)]
Integers = Annotated[Sequence[int], PlainValidator(as_integers)]
Weights = Annotated[Sequence[float], PlainValidator(_as_weights)]


def checked(init: Init) -> Init:
    """Check a constructor's arguments against its annotations, and keep them in `arguments`.

    The sampler's `call` first rewrites a call in another library's style.
    """
    signature = inspect.signature(init)

    @functools.wraps(init)
    def construct(self: Any, *positional: Any, **keywords: Any) -> None:
        owner = next(kind for kind in type(self).__mro__ if vars(kind).get("__init__") is construct)
        positional, keywords = owner.call(positional, keywords)  # type: ignore[attr-defined]
        call = signature.bind(self, *positional, **keywords)
        call.apply_defaults()
        values = {}
        for name, (_, checker) in parameters(owner).items():
            value = call.arguments[name]
            try:
                if name in LINKS:
                    values[name] = None if value is None else self.link(value)
                else:
                    (values[name],) = checker.validate_python((value,))
            except ValidationError as error:
                causes = [{**cause, "loc": ()} for cause in error.errors()]
                raise ConfigError(explain(causes, owner.__name__, name)) from None
        init(self, **values)
        self.arguments = {name: value for name, value in values.items() if name not in LINKS}

    return cast(Init, construct)


def to_json(value: Any) -> Any:
    if not isinstance(value, np.ndarray):
        return value
    whole = value.dtype.kind == "f" and value.max() < 2**53 and not (value % 1).any()
    return (value.astype(np.int64) if whole else value).tolist()  # Whole weights take half the text.
