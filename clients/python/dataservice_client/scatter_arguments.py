"""The arguments of slice_scatter, in Paddle's form or torch's, brought into one."""

import operator
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from .errors import ConfigError

PADDLE = ("x", "value", "axes", "starts", "ends", "strides")
TORCH = ("input", "src", "dim", "start", "end", "step")


class Call(NamedTuple):
    x: Any
    value: Any
    slices: list[tuple[int, slice]]
    """Each axis as it was given, with its slice."""
    names: tuple[str, ...]
    """What the caller calls the six arguments, for errors."""


def bind(positional: Sequence[Any], keywords: Mapping[str, Any]) -> Call:
    for name in keywords:
        if name not in PADDLE + TORCH:
            raise ConfigError(f"unknown argument {reprlib.repr(name)}; give {', '.join(PADDLE)} or {', '.join(TORCH)}")
    if len(positional) > len(PADDLE):
        raise ConfigError(f"slice_scatter takes {len(PADDLE)} arguments, not {len(positional)}")
    paddle, torch = ([name for name in form[2:] if name in keywords] for form in (PADDLE, TORCH))
    if len(positional) > 2:
        (paddle if _is_list(positional[2]) else torch).append(f"a third argument of {reprlib.repr(positional[2])}")
    if paddle and torch:
        raise ConfigError(f"{paddle[0]} belongs to Paddle's form and {torch[0]} to torch's; use one form")
    form = PADDLE if paddle or (not torch and "input" not in keywords and not positional) else TORCH
    # Either form takes either name for its two arrays.
    names = tuple(next((n for n in (PADDLE[at], TORCH[at]) if n in keywords), form[at]) for at in range(len(form)))
    given = dict(zip(names, positional, strict=False))
    for name, argument in keywords.items():
        if name in given or name not in names:
            raise ConfigError(f"{name} is given twice, by position or under its other name")
        given[name] = argument
    if missing := [name for name in (names if form is PADDLE else names[:2]) if name not in given]:
        raise ConfigError(f"{', '.join(missing)} {'is' if len(missing) == 1 else 'are'} required")
    if form is TORCH:
        rows = [(given.get("dim", 0), given.get("start"), given.get("end"), given.get("step"))]
    else:
        for name in names[2:]:
            if not _is_list(given[name]):
                raise ConfigError(f"{name} must be a list, not {reprlib.repr(given[name])}")
            if len(given[name]) != len(given["axes"]):
                raise ConfigError(f"{name} has {len(given[name])} entries, but axes has {len(given['axes'])}")
        rows = list(zip(*(given[name] for name in names[2:]), strict=True))
    return Call(given[names[0]], given[names[1]], [_axis_and_slice(row, names[2:]) for row in rows], names)


def _is_list(argument: Any) -> bool:
    return isinstance(argument, list | tuple | range) or getattr(argument, "ndim", 0) > 0


def _axis_and_slice(row: tuple[Any, ...], names: tuple[str, ...]) -> tuple[int, slice]:
    start, end, step = (None if row[at] is None else _integer(row[at], names[at]) for at in (1, 2, 3))
    if step == 0:
        raise ConfigError(f"{names[3]}: a step cannot be zero")
    return _integer(row[0], names[0]), slice(start, end, step)


def _integer(argument: Any, name: str) -> int:
    if not isinstance(argument, bool):
        try:
            return operator.index(argument)
        except TypeError:
            pass
    raise ConfigError(f"{name}: {reprlib.repr(argument)} is not an integer")
