"""Recognising the arrays of other libraries, without importing those libraries."""

from typing import Any

import numpy as np

from .wire import BFLOAT16, Array


def as_array(value: Any) -> Array | None:
    """Return a NumPy array, framework tensor or PIL image as a NumPy array, and anything else as None."""
    if isinstance(value, np.ndarray):
        return value
    if not hasattr(type(value), "__array__") and not hasattr(type(value), "__array_interface__"):
        return None
    kind = str(getattr(value, "dtype", ""))
    if kind.startswith("torch."):
        if kind == "torch.bfloat16":
            import torch

            bits: Array = value.view(torch.int16).numpy(force=True)
            return bits.view(BFLOAT16)
        return np.asarray(value.numpy(force=True))
    array = np.asarray(value)
    return array.view(BFLOAT16) if kind.endswith("bfloat16") else array
