"""Puts the machine's free memory in a known state before a timing.

A virtual machine may hand its free pages back to its host within seconds. Using one again then costs many times more,
so whoever fills a cache would be timed by what happened to run before it.
"""

import mmap
import time

_SIZE = 5 << 30


def make_resident() -> None:
    """Use some memory and free it, which leaves it as a physical machine's always is."""
    with mmap.mmap(-1, _SIZE, mmap.MAP_PRIVATE) as memory:
        memory.madvise(mmap.MADV_HUGEPAGE)
        memory[:: mmap.PAGESIZE] = bytes(_SIZE // mmap.PAGESIZE)


def let_go() -> None:
    """Leave the machine the time to hand its free pages back."""
    time.sleep(20)
