"""How kernels are compiled and cached."""

import inspect
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba import types

from dataservice import hashing

F = TypeVar("F", bound=Callable[..., Any])

_OPTIONS = {"error_model": "numpy", "no_cfunc_wrapper": True}


def given(kind: Any, dimensions: int = 1) -> Any:
    """The type of an array that is only read. A writable array passes for it, so one compilation serves both."""
    return types.Array(kind, dimensions, "C", readonly=True)


def inner(function: F) -> F:
    """Make a function for other kernels to call. It is compiled only if one of them is not in the cache."""
    return cast(F, numba.njit(no_cpython_wrapper=True, **_OPTIONS)(function))


def inlined(function: F) -> F:
    """Do as `inner` does, for a function that is small or called in a hot loop: a call pushes each array's header."""
    return cast(F, numba.njit(no_cpython_wrapper=True, forceinline=True, **_OPTIONS)(function))


def entry(*arguments: Any, uses: Sequence[Any] = ()) -> Callable[[F], F]:
    """Compile a function for Python to call, or load it from Numba's cache.

    The cache watches only the function's own file, so `uses` lists the other modules whose code it includes.
    """

    def decorate(function: F) -> F:
        sources = [Path(inspect.getfile(module)).read_bytes() for module in uses]
        function.__qualname__ += f"_{hashing.digest(*sources)}"
        try:
            return cast(F, numba.njit(arguments, cache=True, nogil=True, **_OPTIONS)(function))
        except (RuntimeError, OSError):  # No directory can hold the cache.
            return cast(F, numba.njit(arguments, nogil=True, **_OPTIONS)(function))

    return decorate
