"""Turns a frame's arrays into the tensors that the trainer wants, where it wants them."""

import importlib
from collections import OrderedDict
from collections.abc import Callable, MutableMapping
from typing import Any

import numpy as np

from .buffers import Buffers
from .errors import ConfigError
from .finish import Step, finish
from .tree import map_arrays
from .wire import BFLOAT16, CODES, Array

_KEPT = "__numpy__"
_PLAIN = frozenset((str, int, float, bool, bytes, type(None)))


def keep_arrays(batch: Any) -> Any:
    """Mark a batch's NumPy arrays, so that they are delivered as NumPy arrays in any framework."""
    return map_arrays(lambda array: {_KEPT: array}, batch)


def _map_leaves(convert: Callable[[Any], Any], batch: Any) -> Any:
    """Convert all that is not a plain container. A class of the user's, even a dict or a list, is a leaf."""
    kind = type(batch)
    if kind is dict or kind is OrderedDict:
        if _KEPT in batch:
            return batch[_KEPT]
        return kind({key: _map_leaves(convert, item) for key, item in batch.items()})
    if kind is list or kind is tuple or (isinstance(batch, tuple) and hasattr(batch, "_make")):
        items = [item if type(item) in _PLAIN else _map_leaves(convert, item) for item in batch]
        return getattr(batch, "_make", kind)(items)
    return convert(batch)


class Delivery:
    """NumPy, and the base of the other frameworks."""

    def __init__(self) -> None:
        self.buffers = Buffers()

    def prepare(self, batch: Any, steps: list[Step]) -> Any:
        """Finish and convert a batch. This runs ahead of the trainer, on the receiving thread."""
        return _map_leaves(self._convert, finish(batch, steps, self.buffers.array) if steps else batch)

    def hand_over(self, batch: Any) -> None:
        """Called on the trainer's thread, just before it gets `batch`."""

    def _convert(self, leaf: Any) -> Any:
        if type(leaf) is not np.ndarray:
            return self.placed(leaf)
        return self.tensor(leaf) if leaf.dtype in CODES or leaf.dtype == np.complex128 else leaf

    def tensor(self, array: Array) -> Any:
        if array.dtype == BFLOAT16:  # float32 holds every bfloat16 exactly.
            return (array.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
        return array

    def placed(self, value: Any) -> Any:
        """Bring an object that a user's code made to the device, if it knows how to move."""
        return value


def _called(value: Any, method: str, *arguments: Any) -> Any:
    """Return what an object's method makes of it, which may be nothing if it works in place."""
    result = getattr(value, method)(*arguments) if callable(getattr(type(value), method, None)) else None
    return value if result is None else result


class _Torch(Delivery):
    _overlaps = False

    def __init__(self, torch: Any, device: Any) -> None:
        super().__init__()
        self._torch, self._device = torch, device

    def tensor(self, array: Array) -> Any:
        if array.dtype == BFLOAT16:
            tensor = self._torch.from_numpy(array.view(np.int16)).view(self._torch.bfloat16)
        else:
            tensor = self._torch.from_numpy(array)
        return tensor if self._device.type == "cpu" else tensor.to(self._device, non_blocking=self._overlaps)

    def placed(self, value: Any) -> Any:
        return value if self._device.type == "cpu" else _called(value, "to", self._device)


class _Pinned(_Torch):
    """Copies into torch's own pinned memory, which it does not reuse while a copy that the trainer began is running."""

    def __init__(self, torch: Any, device: Any) -> None:
        super().__init__(torch, device)
        self._index = torch.cuda.current_device()

    def prepare(self, batch: Any, steps: list[Step]) -> Any:
        with self._torch.cuda.device(self._index):  # Or this thread would open a context on GPU 0.
            return super().prepare(batch, steps)

    def tensor(self, array: Array) -> Any:
        # Copied by NumPy: `Tensor.pin_memory` would start a thread on every core.
        raw = self._torch.empty(array.nbytes, dtype=self._torch.uint8, device="cpu", pin_memory=True)
        raw.numpy()[:] = array.reshape(-1).view(np.uint8)
        return raw.view(super().tensor(array).dtype).view(array.shape)

    def placed(self, value: Any) -> Any:
        if isinstance(value, MutableMapping) and not hasattr(type(value), "pin_memory"):
            value.update({key: _map_leaves(self.placed, item) for key, item in value.items()})
        return _called(value, "pin_memory")


class _Cuda(_Torch):
    """Copies uint8 from pinned memory on a side stream, and finishes it on the GPU."""

    _overlaps = True

    def __init__(self, torch: Any, device: Any) -> None:
        if not torch.cuda.is_available():
            raise ConfigError(f"device={str(device)!r}, but torch finds no CUDA device")
        index = torch.cuda.current_device() if device.index is None else device.index
        super().__init__(torch, torch.device("cuda", index))
        self._stream = torch.cuda.Stream(self._device)
        self._trainers = torch.cuda.current_stream(self._device)
        self.buffers = Buffers(self._pinned)

    def _pinned(self, size: int) -> Any:
        with self._torch.cuda.device(self._device):  # Or this thread would open a context on GPU 0.
            return self._torch.empty(size, dtype=self._torch.uint8, device="cpu", pin_memory=True).numpy()

    def prepare(self, batch: Any, steps: list[Step]) -> Any:
        cuda = self._torch.cuda
        with cuda.device(self._device), cuda.stream(self._stream):
            try:
                moved = _map_leaves(self._convert, batch)  # Named, so that it is not freed before the wait below.
                return finish(moved, steps)
            finally:
                # The pinned buffer goes back to the pool when `batch` does. A stream's own wait would spin on a core.
                done = cuda.Event(blocking=True)
                done.record(self._stream)
                done.synchronize()

    def placed(self, value: Any) -> Any:
        # `hand_over` cannot reach the tensors inside it, so their memory must belong to the stream that uses them.
        with self._torch.cuda.stream(self._trainers):
            return super().placed(value)

    def hand_over(self, batch: Any) -> None:
        """Keep the side stream from reusing a batch's memory while the trainer's kernels still read it."""
        self._trainers = stream = self._torch.cuda.current_stream(self._device)
        map_arrays(lambda tensor: tensor.is_cuda and tensor.record_stream(stream), batch, self._torch.Tensor)


class _Jax(Delivery):
    def __init__(self, jax: Any, device: Any) -> None:
        super().__init__()
        self._jax, self._device = jax, jax.devices(device)[0] if isinstance(device, str) else device

    def tensor(self, array: Array) -> Any:
        if array.dtype == BFLOAT16:
            array = array.view(self._jax.numpy.bfloat16)
        elif array.dtype.kind in "iu" and (kept := self._jax.dtypes.canonicalize_dtype(array.dtype)) != array.dtype:
            array, wide = array.astype(kept), array
            if (lost := wide[array != wide]).size:
                raise ConfigError(f"the batch holds {lost[0]}, which JAX would cut to {kept}; set JAX_ENABLE_X64=1")
        return self._jax.device_put(array, self._device, may_alias=True)


class _Paddle(Delivery):
    def __init__(self, paddle: Any, device: Any) -> None:
        super().__init__()
        self._paddle, self._device = paddle, paddle.get_device() if device is None else device
        self._stays = str(self._device) in ("cpu", "Place(cpu)")

    def tensor(self, array: Array) -> Any:
        if array.dtype == BFLOAT16:
            return self._paddle.to_tensor(array.view(np.uint16), place=self._device)
        if array.dtype.kind == "u" and array.itemsize > 1:  # Paddle would read uint16 as bfloat16.
            array = array.astype(np.int32 if array.itemsize == 2 else np.int64)
        return self.placed(self._paddle.from_dlpack(array))

    def placed(self, value: Any) -> Any:
        return value if self._stays else _called(value, "to", self._device)


FRAMEWORKS = ("numpy", "torch", "jax", "paddle")


def delivery(framework: str, device: Any, *, pin_memory: bool = False) -> Delivery:
    """Call this on the trainer's thread, whose current device it takes."""
    if framework == "numpy":
        return Delivery()
    try:
        module = importlib.import_module(framework)
    except ImportError as error:
        raise ConfigError(f"framework={framework!r} needs that package: {error}") from error
    try:
        if framework != "torch":
            return (_Jax if framework == "jax" else _Paddle)(module, device)
        device = module.device("cpu" if device is None else device)
    except (RuntimeError, TypeError) as error:
        raise ConfigError(f"{framework} cannot use device={device!r}: {error}") from error
    if pin_memory and device.type == "cpu" and module.cuda.is_available():
        return _Pinned(module, device)
    return (_Cuda if device.type == "cuda" else _Torch)(module, device)
