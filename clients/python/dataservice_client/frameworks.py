"""Turns a frame's arrays into the tensors that the trainer wants, where it wants them."""

import importlib
from typing import Any

import numpy as np

from .buffers import Buffers
from .errors import ConfigError
from .finish import Step, finish
from .tree import map_arrays
from .wire import BFLOAT16, CODES, Array


class Delivery:
    """NumPy, and the base of the other frameworks."""

    def __init__(self) -> None:
        self.buffers = Buffers()

    def prepare(self, batch: Any, steps: list[Step]) -> Any:
        """Finish and convert a batch. This runs ahead of the trainer, on the receiving thread."""
        return map_arrays(self._convert, finish(batch, steps, self.buffers.array) if steps else batch)

    def hand_over(self, batch: Any) -> None:
        """Called on the trainer's thread, just before it gets `batch`."""

    def _convert(self, array: Array) -> Any:
        return self.tensor(array) if array.dtype in CODES or array.dtype == np.complex128 else array

    def tensor(self, array: Array) -> Any:
        if array.dtype == BFLOAT16:  # float32 holds every bfloat16 exactly.
            return (array.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
        return array


class _Torch(Delivery):
    def __init__(self, torch: Any, device: Any) -> None:
        super().__init__()
        self._torch, self._device = torch, torch.device(device or "cpu")

    def tensor(self, array: Array) -> Any:
        if array.dtype == BFLOAT16:
            tensor = self._torch.from_numpy(array.view(np.int16)).view(self._torch.bfloat16)
        else:
            tensor = self._torch.from_numpy(array)
        return tensor if self._device.type == "cpu" else tensor.to(self._device, non_blocking=self._overlaps)

    _overlaps = False


class _Cuda(_Torch):
    """Copies uint8 from pinned memory on a side stream, and finishes it on the GPU."""

    _overlaps = True

    def __init__(self, torch: Any, device: Any) -> None:
        super().__init__(torch, device)
        if not torch.cuda.is_available():
            raise ConfigError(f"device={str(device)!r}, but torch finds no CUDA device")
        if self._device.index is None:
            self._device = torch.device("cuda", torch.cuda.current_device())
        self._stream = torch.cuda.Stream(self._device)
        self.buffers = Buffers(self._pinned)

    def _pinned(self, size: int) -> Any:
        with self._torch.cuda.device(self._device):  # Or this thread would open a context on GPU 0.
            return self._torch.empty(size, dtype=self._torch.uint8, pin_memory=True).numpy()

    def prepare(self, batch: Any, steps: list[Step]) -> Any:
        with self._torch.cuda.device(self._device), self._torch.cuda.stream(self._stream):
            moved = finish(map_arrays(self._convert, batch), steps)
        self._stream.synchronize()  # The pinned buffer goes back to the pool when `batch` does.
        return moved

    def hand_over(self, batch: Any) -> None:
        stream = self._torch.cuda.current_stream(self._device)
        map_arrays(lambda tensor: tensor.record_stream(stream), batch, self._torch.Tensor)


class _Jax(Delivery):
    def __init__(self, jax: Any, device: Any) -> None:
        super().__init__()
        self._jax, self._device = jax, jax.devices(device)[0] if isinstance(device, str) else device

    def tensor(self, array: Array) -> Any:
        if array.dtype == BFLOAT16:
            array = array.view(self._jax.numpy.bfloat16)
        return self._jax.device_put(array, self._device, may_alias=True)


class _Paddle(Delivery):
    def __init__(self, paddle: Any, device: Any) -> None:
        super().__init__()
        self._paddle, self._device = paddle, device

    def tensor(self, array: Array) -> Any:
        if array.dtype == BFLOAT16:
            return self._paddle.to_tensor(array.view(np.uint16), place=self._device)
        if array.dtype.kind == "u" and array.itemsize > 1:  # Paddle would read uint16 as bfloat16.
            array = array.astype(np.int32 if array.itemsize == 2 else np.int64)
        tensor = self._paddle.from_dlpack(array)
        return tensor if self._device is None else tensor.to(self._device)


FRAMEWORKS = ("numpy", "torch", "jax", "paddle")


def delivery(framework: str, device: Any) -> Delivery:
    if framework == "numpy":
        return Delivery()
    try:
        module = importlib.import_module(framework)
    except ImportError as error:
        raise ConfigError(f"framework={framework!r} needs that package: {error}") from error
    if framework == "torch":
        return (_Cuda if module.device(device or "cpu").type == "cuda" else _Torch)(module, device)
    return (_Jax if framework == "jax" else _Paddle)(module, device)
