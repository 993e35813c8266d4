"""Users' code that misbehaves at an exact point. Test servers import this file from beside their config."""

import contextlib
import os
import signal
import time
from pathlib import Path

import numpy as np

from dataservice.config.context import progress


class Rows:
    """Sample i is `size` bytes of i."""

    def __init__(self, length, size=8):
        self.length, self.size = length, size

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return np.full(self.size, index % 251, np.uint8)


class Trap(Rows):
    """A worker that reaches a sample in `at` takes one of the files in `armed`, and waits until that is removed."""

    def __init__(self, length, at, folder):
        super().__init__(length)
        self.at, self.folder = at, Path(folder)

    def __getitem__(self, index):
        mine = self.folder / "caught" / str(os.getpid())
        for bait in (self.folder / "armed").iterdir() if index in self.at else ():
            with contextlib.suppress(FileNotFoundError):
                bait.rename(mine)
                break
        while mine.exists():
            time.sleep(0.01)
        return super().__getitem__(index)


class Leaky(Rows):
    def __init__(self, length, leak):
        super().__init__(length)
        self.leak, self.kept = leak, []

    def __getitem__(self, index):
        self.kept.append(np.ones(self.leak, np.uint8))
        time.sleep(0.02)
        return super().__getitem__(index)


class Runaway(Rows):
    """Sample 3 takes memory, up to 2 GiB, and keeps it."""

    def __getitem__(self, index):
        kept = []
        while index == 3:
            kept += [np.ones(32 << 20, np.uint8)] if len(kept) < 64 else []
            time.sleep(0.01)
        return super().__getitem__(index)


class Reserving(Rows):
    """Each sample takes address space, but no memory, and never gives it back."""

    def __init__(self, length):
        super().__init__(length)
        self.kept = []

    def __getitem__(self, index):
        self.kept.append(np.empty(256 << 20, np.uint8))
        time.sleep(0.005)  # Or many samples would share one task.
        return super().__getitem__(index)


class Cached(Rows):
    deterministic = True
    version = "1"

    def __init__(self, length, size, tears=None):
        super().__init__(length, size)
        self.tears = tears

    def __getitem__(self, index):
        if self.tears and index == 5 and not os.path.exists(self.tears):
            Path(self.tears).touch()
            os.pwritev = _write_half_and_die
        return np.random.default_rng(index).integers(0, 256, self.size, np.uint8)


def _write_half_and_die(fd, parts, at):
    data = b"".join(parts)
    os.pwrite(fd, data[: len(data) // 2], at)
    os.kill(os.getpid(), signal.SIGKILL)


class SlowToOpen(Rows):
    """Its constructor waits while the file `gate` exists."""

    def __init__(self, length, gate, reports):
        super().__init__(length)
        while os.path.exists(gate):
            if reports:
                progress("counting", 0)
            time.sleep(0.01)


class Careless(Rows):
    def __init__(self, length, url, api_key):
        super().__init__(length)
        self.url, self.api_key = url, api_key

    def __getitem__(self, index):
        if index == 1:
            raise ValueError(f"{self.url} refused {self.api_key} and {os.environ['SOME_SECRET']}")
        return super().__getitem__(index)


def add(sample, amount, login=None):
    return sample + np.uint8(amount)
