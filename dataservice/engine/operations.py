"""Builds a loader's transforms, and arranges them: what is cached, what is fused, what waits for the client."""

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from dataservice import hashing, limits
from dataservice.config import live
from dataservice.config.context import Bound
from dataservice.sources.base import Source
from dataservice.sources.user import state_digest
from dataservice.transforms.base import Finishing, Transform
from dataservice.transforms.fused import Geometric
from dataservice.transforms.tensor import PILToTensor, ToTensor
from dataservice.transforms.user import UserTransform
from dataservice_client.errors import ConfigError


@dataclass(frozen=True)
class Operation:
    transform: Transform
    key: int
    """Separates its draws from other operations'. It does not change when others are added or removed."""
    spec: Any
    """Identifies it on any machine."""
    local: str = ""
    """Adds what identifies a user's code here."""


def keys_of(made: Sequence[Any]) -> list[int]:
    seen: Counter[str] = Counter()
    keys = []
    for name in (type(each).__name__ for each in made):
        keys.append(hashing.key("operation", name, seen[name]))
        seen[name] += 1
    return keys


def build(specs: Sequence[Bound]) -> list[Operation]:
    limits.check("the number of transforms", len(specs), limits.TRANSFORMS)
    made = [Transform.build(bound) for bound in specs]
    operations = []
    for transform, key, bound in zip(made, keys_of(made), specs, strict=True):
        spec = [live.portable(bound.identity()), transform.version]
        local = ""
        if isinstance(transform, UserTransform) and transform.deterministic:
            registered = bound.context.components.get(bound.component.type)
            local = hashing.digest(state_digest(transform.function, bound), registered and dict(registered))
        elif transform.deterministic and live.is_in(bound.identity()):  # Its spec does not show its arguments.
            local = state_digest(transform, bound)
        operations.append(Operation(transform, key, spec, local))
    return operations


def identity(operations: Sequence[Operation]) -> str:
    return hashing.digest([[each.spec, each.local] for each in operations])


def arrange(operations: Sequence[Operation]) -> list[Operation]:
    """Put the change of layout after the built-in steps that follow it, and merge neighbours that can be merged."""
    arranged: list[Operation] = []
    waiting: list[Operation] = []
    changed = False
    for operation in operations:
        transform = operation.transform
        if isinstance(transform, PILToTensor | ToTensor):
            if not waiting and not changed:
                waiting.append(replace(operation, transform=PILToTensor()))
            if isinstance(transform, ToTensor):
                waiting.append(operation)
            continue
        if transform.needs_channels_last and changed:
            raise ConfigError(f"{type(transform).__name__} works on uint8 H×W×C images; put it before ToTensor")
        if not transform.needs_channels_last:
            changed = (changed or bool(waiting)) and not transform.runs_user_code
            arranged, waiting = arranged + waiting, []
        if arranged and (merged := arranged[-1].transform.fuse(transform)):
            first = arranged.pop()
            operation = Operation(merged, first.key, [first.spec, operation.spec], first.local + operation.local)
        arranged.append(operation)
    return arranged + waiting


def cached_prefix(source: Source, operations: Sequence[Operation]) -> list[Operation] | None:
    """Return the leading operations whose output is worth keeping, or None if not even the samples are."""

    def cacheable(operation: Operation) -> bool:
        return operation.transform.deterministic and not isinstance(operation.transform, PILToTensor | Finishing)

    prefix = list(itertools.takewhile(cacheable, operations))
    costly = any(not isinstance(each.transform, Geometric) or each.transform.resamples for each in prefix)
    return prefix if source.deterministic and (source.decodes or costly) else None


def finishing_tail(operations: Sequence[Operation]) -> list[Operation]:
    return list(itertools.takewhile(lambda each: isinstance(each.transform, Finishing), reversed(operations)))[::-1]
