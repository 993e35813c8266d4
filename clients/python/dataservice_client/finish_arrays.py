"""The few operations that NumPy and torch spell differently, so that finishing is written once for both."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from .errors import ConfigError
from .wire import Array

Allocate = Callable[[tuple[int, ...], Any], Array]


def dtype_name(array: Any) -> str:
    return str(array.dtype).removeprefix("torch.") if not isinstance(array, np.ndarray) else _NAMES.get(array.dtype, "")


_NAMES = {np.dtype(code): np.dtype(code).name for code in "?bBhHiIqQefd"}


class NumPyArrays:
    """Arrays in host memory, where large ones come from `allocate`."""

    library: Any = np
    in_host_memory = True

    def __init__(self, allocate: Allocate) -> None:
        self._allocate = allocate

    def empty(self, shape: tuple[int, ...], dtype: str) -> Any:
        return self._allocate(shape, np.dtype(dtype))

    def constant(self, values: Any, dtype: str) -> Any:
        """Bring numbers or a NumPy array to where the batch is."""
        return np.asarray(values, dtype)

    def converted(self, array: Any, dtype: str) -> Any:
        """Always a copy."""
        return array.astype(dtype)

    def mirrored(self, array: Any) -> Any:
        """Return the rows in reverse order, for reading."""
        return array[::-1]


class TorchArrays(NumPyArrays):
    """Tensors on one device."""

    def __init__(self, device: Any) -> None:
        self.library = sys.modules["torch"]
        self.in_host_memory = device.type == "cpu"
        self._device = device

    def empty(self, shape: tuple[int, ...], dtype: str) -> Any:
        return self.library.empty(shape, dtype=getattr(self.library, dtype), device=self._device)

    def constant(self, values: Any, dtype: str) -> Any:
        on_host = self.library.from_numpy(np.array(values)).to(getattr(self.library, dtype))
        return on_host.to(self._device, non_blocking=True)

    def converted(self, array: Any, dtype: str) -> Any:
        return array.to(getattr(self.library, dtype), copy=True)

    def mirrored(self, array: Any) -> Any:
        return array.flip(0)


def arrays_for(value: Any, what: str, allocate: Allocate) -> NumPyArrays:
    if isinstance(value, np.ndarray):
        if not dtype_name(value):
            raise ConfigError(f"the batch's {what} have the dtype {value.dtype}; they must be integers or floats")
        return NumPyArrays(allocate)
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        return TorchArrays(value.device)
    raise ConfigError(f"the batch's {what} must be stacked in one array, but they are a {type(value).__name__}")
