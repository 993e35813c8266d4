"""Objects of the running program inside specs. Workers are forks, so they find each one by its name."""

import itertools
from typing import Any

PREFIX = "live:"

_objects: dict[str, Any] = {}
_numbers = itertools.count()


def hold(value: Any) -> str:
    """Return a component type that stands for `value` in this process and its later forks."""
    kind = value if hasattr(value, "__qualname__") else type(value)
    name = f"{PREFIX}{kind.__qualname__}#{next(_numbers)}"
    _objects[name] = value
    return name


def find(name: str) -> Any:
    return _objects[name]


def release(name: str) -> None:
    _objects.pop(name, None)


def is_in(spec: Any) -> bool:
    return repr(PREFIX)[:-1] in repr(spec)


def portable(spec: Any) -> Any:
    """Return a spec without the numbers of its live objects, which differ from run to run."""
    if isinstance(spec, str) and spec.startswith(PREFIX):
        return spec.partition("#")[0]
    if isinstance(spec, dict):
        return {str(name): portable(value) for name, value in spec.items()}
    if isinstance(spec, list | tuple) and spec and not isinstance(spec[0], int | float):
        return [portable(value) for value in spec]
    return spec
