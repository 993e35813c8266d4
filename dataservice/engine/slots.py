"""Hands out the slots of shared memory that workers write frames into, within a budget of bytes."""

import itertools
import mmap
import os
import sys
import threading
import time
from dataclasses import dataclass

from dataservice.engine.memory_files import free_pages, memory_file
from dataservice_client.arena import SERIAL, STRIDE, Arena

_SLOTS = 1 << 16 if sys.platform == "linux" else 1024
_SLOW_TO_FREE = 32 << 20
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
        self.fd = memory_file("batches", _SLOTS * STRIDE)
        self.arena = Arena(self.fd, writable=False)
        self.read_only = self.fd
        if sys.platform == "linux":  # What clients are given: they can neither write to it nor open it anew.
            self.read_only = os.open(f"/proc/self/fd/{self.fd}", os.O_RDONLY)
            os.fchmod(self.fd, 0o400)
        self.leased = self.idle = self._count = 0
        self._free: list[Slot] = []
        self._empty: list[int] = []
        self._numbers, self._serials = itertools.count(), itertools.count(1)

    def fits(self, size: int) -> bool:
        """A batch that is larger than the whole budget is still made, alone."""
        return (self.leased + size <= self.budget and self._count < _SLOTS // 2) or not self._count

    def take(self, size: int) -> Slot:
        # The slot that was freed last is the likeliest to be in the CPU's cache.
        most = min(2 * size + (1 << 20), max(self.budget - self.leased, size + size // 8))
        slot = next((slot for slot in reversed(self._free) if size // 4 <= slot.size <= most), None)
        # Else one that can grow, or every new loader's guess at its size would leave one more small slot idle.
        slot = slot or next((slot for slot in reversed(self._free) if slot.size <= most), None)
        if slot:
            self._free.remove(slot)
            self.idle -= slot.size
        else:
            slot = Slot(self._empty.pop() if self._empty else next(self._numbers), 0)
        slot.size = max(slot.size, size)
        self.leased += slot.size
        self._count += 1
        self._stamp(slot, next(self._serials))
        self._make_room()
        return slot

    def filled(self, slot: Slot, size: int, *, guessed: bool) -> None:
        """Account for what a worker wrote. If its size was only `guessed`, it holds no more than that."""
        size = size if guessed else max(size, slot.size)
        if size < slot.size:
            self._free_pages(slot, size)
        self.leased += size - slot.size
        slot.size = size
        self._make_room()

    def release(self, slot: Slot) -> None:
        self._stamp(slot, 0)
        self.leased -= slot.size
        self._count -= 1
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

    def _make_room(self) -> None:
        while self._free and (self.leased + self.idle > self.budget or len(self._free) > _SLOTS // 4):
            self._trim()

    def _trim(self) -> None:
        slot = self._free.pop(0)
        self.idle -= slot.size
        if slot.size > _SLOW_TO_FREE:
            threading.Thread(target=self._discard, args=(slot,), daemon=True).start()
        else:
            self._discard(slot)

    def _discard(self, slot: Slot) -> None:
        self._free_pages(slot, 0)
        self._empty.append(slot.number)

    def _free_pages(self, slot: Slot, keep: int) -> None:
        keep = -(-keep // mmap.PAGESIZE) * mmap.PAGESIZE
        # To the slot's very end: a worker that failed or died may have written more than it was ever counted for.
        free_pages(self.fd, slot.number * STRIDE + keep, STRIDE - keep)
