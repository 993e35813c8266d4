"""Makes users' code reproducible, unchanged, by seeding the global generators that it draws from."""

import contextlib
import random
import sys
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np


def seed_globals(key: int, leave: Collection[str] = ()) -> None:
    if "python" not in leave:
        random.seed(key)
    if "numpy" not in leave:
        np.random.seed(key >> 32)
    if torch := sys.modules.get("torch"):
        # `torch.manual_seed` also visits every accelerator, at 80 times the cost.
        torch.default_generator.manual_seed(key)


_python_state, _numpy_state = random.getstate, np.random.get_state


def _next_draws() -> dict[str, float]:
    torch = sys.modules.get("torch")
    tensor = torch.rand((), dtype=torch.float64, device="cpu").item() if torch else 0.0
    return {"python": random.random(), "numpy": np.random.random(), "torch": tensor}


def drawn_since(key: int) -> set[str]:
    """Name the generators that have been used since `seed_globals(key)`."""
    found = _next_draws()
    seed_globals(key)
    return {name for name, draw in _next_draws().items() if draw != found[name]}


@contextlib.contextmanager
def noting_use(key: int) -> Iterator[set[str]]:
    """Seed once, and afterwards hold the names of the generators that were drawn from, or had their state read."""
    used: set[str] = set()

    def noted(name: str, read: Any) -> Any:
        return lambda *args, **keywords: used.add(name) or read(*args, **keywords)  # type: ignore[func-returns-value]

    seed_globals(key)
    random.getstate, np.random.get_state = noted("python", _python_state), noted("numpy", _numpy_state)
    try:
        yield used
    finally:
        random.getstate, np.random.get_state = _python_state, _numpy_state
        used.update(drawn_since(key))


@contextlib.contextmanager
def preserved_globals() -> Iterator[None]:
    """Hide our seeding from a trainer whose process we work in."""
    torch = sys.modules.get("torch")
    python, numpy, tensors = random.getstate(), np.random.get_state(), torch and torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        if torch:
            torch.set_rng_state(tensors)
