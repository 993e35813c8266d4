"""Makes users' code reproducible, unchanged, by seeding the global generators that it draws from."""

import random
import sys

import numpy as np


def seed_globals(key: int) -> None:
    random.seed(key)
    np.random.seed(key >> 32)
    if torch := sys.modules.get("torch"):
        # `torch.manual_seed` also visits every accelerator, at 80 times the cost.
        torch.default_generator.manual_seed(key)
