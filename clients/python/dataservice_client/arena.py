"""The shared memory that holds a server's finished frames: one sparse file, with a slot every `STRIDE` bytes."""

import mmap
import struct

import numpy as np

from .wire import Bytes

STRIDE = 4 << 30
TICKET_BYTES = 32
SERIAL = struct.Struct("<Q")
"""A slot starts with the serial number of its content, which the server clears before it reuses the slot."""
NOTE = struct.Struct("<QQQ")
"""Offset, size and serial of frames in the arena. With serial 0, `size` bytes follow on the socket instead."""


class Arena:
    """Maps slots on demand, and keeps them mapped: a fresh mapping costs several times the copy."""

    def __init__(self, fd: int, *, writable: bool) -> None:
        self.fd = fd
        self._access = mmap.ACCESS_WRITE if writable else mmap.ACCESS_READ
        self._mapped: dict[int, Bytes] = {}

    def slot(self, number: int, size: int) -> Bytes:
        """Return at least the first `size` bytes of a slot."""
        view = self._mapped.pop(number, None)
        if view is None or len(view) < size:
            length = min(STRIDE, max(4 << 20, 1 << size.bit_length()))
            view = np.frombuffer(mmap.mmap(self.fd, length, access=self._access, offset=number * STRIDE), np.uint8)
            if len(self._mapped) >= 64:  # Each mapping holds a file descriptor.
                del self._mapped[next(iter(self._mapped))]
        self._mapped[number] = view
        return view
