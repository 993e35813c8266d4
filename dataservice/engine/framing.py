"""Writes a task's frames end to end in a slot."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from dataservice import limits
from dataservice_client import frames, wire
from dataservice_client.frames import Frame
from dataservice_client.wire import Array, Bytes, Stack

_FIRST = 64  # After the slot's serial number.
_IMAGES = 64 << 10


class FrameWriter:
    """`space(size)` gives at least that much of the slot."""

    def __init__(self, space: Callable[[int], Bytes], *, objects: bool) -> None:
        self._space, self._objects = space, objects
        self._lent: Array | None = None
        self.edges = [_FIRST]

    def allocate(self, shape: tuple[int, ...], dtype: Any) -> Array:
        """Lend the first frame's images their final place, with room before it for the header and small tensors."""
        size = math.prod(shape) * np.dtype(dtype).itemsize
        limits.check("the batch size in bytes", size, limits.BATCH_BYTES)
        if len(self.edges) > 1 or self._lent is not None:
            return np.empty(shape, dtype)
        self._lent = np.ndarray(shape, dtype, self._space(_IMAGES + size), _IMAGES)
        return self._lent

    def write(self, frame: Frame) -> None:
        header, tensors = frames.lay_out(frame, self._objects)
        size = wire.file_size(header, tensors)
        limits.check("the batch size in bytes", size, limits.BATCH_BYTES)
        limits.check("the size of a batch's strings and structure", len(header), wire.MAX_HEADER_BYTES)
        lent, self._lent = self._lent, None
        if lent is not None:
            if tensors[-1] is lent and size - lent.nbytes <= _IMAGES - _FIRST:
                self.edges[0] = _IMAGES + lent.nbytes - size
                tensors.pop()
            tensors = [np.array(tensor) if _overlaps(tensor, lent) else tensor for tensor in tensors]
        start = self.edges[-1]
        wire.write(header, tensors, self._space(start + size)[start:])
        self.edges.append(start + size)


def _overlaps(tensor: Array, lent: Array) -> bool:
    return any(np.may_share_memory(part, lent) for part in (tensor.rows if isinstance(tensor, Stack) else [tensor]))
