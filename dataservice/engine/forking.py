"""Starts processes by forking, so that they share the parent's imports, kernels and live objects."""

import contextlib
import ctypes
import gc
import os
import signal
import sys
import traceback
import warnings
from collections.abc import Callable, Collection

_PR_SET_PDEATHSIG = 1
_inherited: set[int] = {0, 1, 2}


def open_descriptors() -> set[int]:
    listed = map(int, os.listdir("/proc/self/fd" if sys.platform == "linux" else "/dev/fd"))
    found = set()
    for fd in listed:
        with contextlib.suppress(OSError):  # The listing's own.
            os.fstat(fd)
            found.add(fd)
    return found


def keep_open_descriptors() -> None:
    """Let children keep what is open now: the cache, the slots and the user's files, but no socket opened later."""
    _inherited.update(open_descriptors())


def fork(main: Callable[[], None]) -> int:
    """Run `main` in a child, which never returns to the caller's stack or runs its exit handlers."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, ValueError, OSError):
            stream.flush()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Of threads: the child uses none of theirs.
        pid = os.fork()
    if pid:
        return pid
    status = 1
    try:
        gc.freeze()  # Collecting the parent's objects would copy their pages, and run their finalisers here.
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole group; the parent decides.
        for number in (signal.SIGTERM, signal.SIGCHLD):
            signal.signal(number, signal.SIG_DFL)
        main()
        status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        with contextlib.suppress(BaseException):
            sys.stdout.flush()
            sys.stderr.flush()
        os._exit(status)


def fork_worker(main: Callable[[], None], keep: Collection[int]) -> int:
    """Fork a child that holds none of the server's sockets, and dies with it. Call this on the main thread."""
    parent = os.getpid()

    def run() -> None:
        if sys.platform == "linux":
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != parent:
            return
        # Replaced rather than closed: an inherited object may yet close its number, which must not be reused by then.
        nothing = os.open(os.devnull, os.O_RDWR)
        for fd in open_descriptors() - _inherited - {nothing, *keep}:
            os.dup2(nothing, fd, inheritable=False)
        main()

    return fork(run)
