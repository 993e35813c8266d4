"""Memory for batches, reused because first touching a page costs more than filling it."""

import math
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np

from .wire import ALIGNMENT, Array, Bytes

_POOLED_BYTES = 128 << 10  # Below this, malloc reuses memory by itself.


def _fresh(size: int) -> Bytes:
    return np.empty(size, np.uint8)


class Buffers:
    """Lends memory, and takes it back only when no view of it is left."""

    def __init__(self, create: Callable[[int], Bytes] = _fresh, keep: int = 12) -> None:
        self._create = create
        self._free: deque[Bytes] = deque(maxlen=keep)

    def take(self, size: int, aligned: int = 0) -> Bytes:
        """Return `size` writable bytes. The one at `aligned`, rounded down to a multiple of 8, is 64-byte aligned."""
        pooled = size >= _POOLED_BYTES
        raw = self._find(size + ALIGNMENT) if pooled else _fresh(size + ALIGNMENT)
        start = -(raw.ctypes.data + aligned - aligned % 8) % ALIGNMENT
        # Through a memoryview, so that NumPy makes `lease`, not `raw`, the base of every later view.
        lease = np.frombuffer(raw.data[start : start + size], np.uint8)
        if pooled:
            weakref.finalize(lease, self._free.append, raw).atexit = False
        return lease

    def array(self, shape: tuple[int, ...], dtype: Any) -> Array:
        return np.ndarray(shape, dtype, self.take(math.prod(shape) * np.dtype(dtype).itemsize))

    def _find(self, size: int) -> Bytes:
        # Finalisers run on any thread, so only the deque's atomic operations are used.
        for _ in range(len(self._free)):
            try:
                raw = self._free.pop()
            except IndexError:
                break
            if size <= len(raw) <= 2 * size:
                return raw
            self._free.appendleft(raw)
        return self._create(size + size // 16)
