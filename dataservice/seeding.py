"""Makes users' code reproducible, unchanged, by seeding the global generators that it draws from."""

import contextlib
import random
import sys
from collections.abc import Iterator

import numpy as np


def seed_globals(key: int) -> None:
    random.seed(key)
    np.random.seed(key >> 32)
    if torch := sys.modules.get("torch"):
        # `torch.manual_seed` also visits every accelerator, at 80 times the cost.
        torch.default_generator.manual_seed(key)


def next_draws() -> tuple[float, ...]:
    """Draw once from each global generator: equal results mean that nobody else has drawn."""
    torch = sys.modules.get("torch")
    return random.random(), np.random.random(), torch.rand((), device="cpu").item() if torch else 0.0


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
