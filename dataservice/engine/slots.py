"""Hands out the slots of shared memory that workers write frames into, within a budget of bytes."""

import itertools
import mmap
import os
import sys
import time
from dataclasses import dataclass

from dataservice.engine.budget import free_pages, memory_file
from dataservice_client.arena import SERIAL, STRIDE, Arena

_SLOTS = 1 << 16
_IDLE_SECONDS = 10


@dataclass(eq=False, slots=True)
class Slot:
    number: int
    size: int
    """The bytes that it holds, or is expected to."""
    serial: int = 0
    freed_at: float = 0.0


class Slots:
    def __init__(self, budget: int) -> None:
        self.budget = budget
        self.fd = memory_file("batches", _SLOTS * STRIDE if sys.platform == "linux" else 1024 * STRIDE)
        self.arena = Arena(self.fd, writable=False)
        self.read_only = self.fd
        if sys.platform == "linux":  # What clients are given: they can neither write to it nor open it anew.
            self.read_only = os.open(f"/proc/self/fd/{self.fd}", os.O_RDONLY)
            os.fchmod(self.fd, 0o400)
        self.leased = self.idle = 0
        self._free: list[Slot] = []
        self._empty: list[int] = []
        self._numbers, self._serials = itertools.count(), itertools.count(1)

    def fits(self, size: int) -> bool:
        """A batch that is larger than the whole budget is still made, alone."""
        return self.leased + size <= self.budget or not self.leased

    def take(self, size: int) -> Slot:
        # The slot that was freed last is the likeliest to be in the CPU's cache.
        slot = next((slot for slot in reversed(self._free) if size // 4 <= slot.size <= 2 * size + (1 << 20)), None)
        if slot:
            self._free.remove(slot)
            self.idle -= slot.size
        else:
            slot = Slot(self._empty.pop() if self._empty else next(self._numbers), 0)
        slot.size = max(slot.size, size)
        self.leased += slot.size
        self._stamp(slot, next(self._serials))
        while self._free and self.leased + self.idle > self.budget:
            self._trim()
        return slot

    def filled(self, slot: Slot, size: int, *, guessed: bool) -> None:
        """Account for what a worker wrote. If its size was only `guessed`, it holds no more than that."""
        size = size if guessed else max(size, slot.size)
        if size < slot.size:
            self._free_pages(slot, size)
        self.leased += size - slot.size
        slot.size = size

    def release(self, slot: Slot) -> None:
        self._stamp(slot, 0)
        self.leased -= slot.size
        self.idle += slot.size
        slot.freed_at = time.monotonic()
        self._free.append(slot)

    def tick(self) -> None:
        began = time.monotonic()
        while self._free and began - self._free[0].freed_at > _IDLE_SECONDS and time.monotonic() - began < 0.01:
            self._trim()

    def _stamp(self, slot: Slot, serial: int) -> None:
        slot.serial = serial
        os.pwrite(self.fd, SERIAL.pack(serial), slot.number * STRIDE)

    def _trim(self) -> None:
        slot = self._free.pop(0)
        self.idle -= slot.size
        self._free_pages(slot, 0)
        self._empty.append(slot.number)

    def _free_pages(self, slot: Slot, keep: int) -> None:
        keep = -(-keep // mmap.PAGESIZE) * mmap.PAGESIZE
        with mmap.mmap(self.fd, slot.size + mmap.PAGESIZE, offset=slot.number * STRIDE + keep) as pages:
            free_pages(pages, 0, len(pages))
