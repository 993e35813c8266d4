"""One sample cache for all of a user's loaders on a node, which lasts as long as any of them does.

It is a file in memory with no name. Its holders all accept on one abstract Unix socket, and give a newcomer both the
file and that socket. So no holder is special, and the kernel frees everything when the last one ends, however it ends.
"""

import contextlib
import logging
import mmap
import os
import select
import socket
import struct
import sys
import threading
import time
import weakref
from pathlib import Path

from dataservice.config.context import default_state_dir
from dataservice.engine.budget import Budget
from dataservice.engine.cache_file import MAGIC, CacheFile
from dataservice.hashing import digest

log = logging.getLogger(__name__)

_PATIENCE = 5.0
_CREDENTIALS = struct.Struct("iII")
_listeners: weakref.WeakSet[socket.socket] = weakref.WeakSet()
# One for each file: closing a second descriptor of it would drop this process's locks.
_held: weakref.WeakValueDictionary[str, "Cache"] = weakref.WeakValueDictionary()


class Cache:
    """Holds a cache file open, and offers it on `listener`, until it is collected."""

    def __init__(self, file: CacheFile, listener: socket.socket | None = None) -> None:
        self.file, self.owner = file, os.getpid()
        if listener is None:
            weakref.finalize(self, os.close, file.fd).atexit = False
            return
        alarm, bell = socket.socketpair()
        _listeners.add(listener)
        weakref.finalize(self, _ring, bell, self.owner).atexit = False
        threading.Thread(target=_offer, args=(listener, alarm, file.fd), name="dataservice-cache", daemon=True).start()


def _ring(bell: socket.socket, owner: int) -> None:
    with bell, contextlib.suppress(OSError):
        if os.getpid() == owner:
            bell.shutdown(socket.SHUT_RDWR)


def _is_ours(peer: socket.socket) -> bool:
    """Cached samples are pickles, and an abstract socket has no permissions, so both ends check the other's user."""
    credentials = peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return bool(_CREDENTIALS.unpack(credentials)[1] == os.geteuid())


def _offer(listener: socket.socket, alarm: socket.socket, fd: int) -> None:
    with listener, alarm:
        poll = select.poll()
        for sock in (listener, alarm):
            poll.register(sock, select.POLLIN)
        while alarm.fileno() not in dict(poll.poll()):
            try:
                with listener.accept()[0] as peer:
                    if _is_ours(peer):
                        socket.send_fds(peer, [b"\0"], [fd, listener.fileno()])
            except OSError:  # Another holder was quicker, the newcomer has gone, or descriptors have run out.
                time.sleep(0.01)
    os.close(fd)


def _create(size: int | None) -> CacheFile:
    return CacheFile.in_memory(Budget.divide(cache=size).cache)


def _join(address: str) -> Cache:
    with socket.socket(socket.AF_UNIX) as peer:
        peer.settimeout(_PATIENCE)
        peer.connect(address)
        if not _is_ours(peer):
            raise PermissionError("another user has its socket's name")
        fds = socket.recv_fds(peer, 1, 2)[1]
    for fd in fds:
        os.set_inheritable(fd, False)
    if len(fds) != 2:
        raise ConnectionResetError("its last holder has just left")
    listener = socket.socket(fileno=fds[1])
    listener.setblocking(False)
    return Cache(CacheFile(fds[0]), listener)


def _found(address: str, size: int | None) -> Cache:
    with contextlib.ExitStack() as cleanup:
        listener = cleanup.enter_context(socket.socket(socket.AF_UNIX))
        listener.setblocking(False)
        listener.bind(address)
        listener.listen(1024)
        cache = Cache(_create(size), listener)
        cleanup.pop_all()
    return cache


def _shared(name: str, size: int | None) -> Cache:
    address, deadline = f"\0dataservice-cache-{name}", time.monotonic() + _PATIENCE
    while True:
        with contextlib.suppress(OSError):
            return _found(address, size)
        try:
            return _join(address)
        except OSError as error:
            if not isinstance(error, ConnectionError) or time.monotonic() > deadline:
                log.warning("cannot share this node's sample cache (%s), so this process keeps its own", error)
                return Cache(_create(size))
        time.sleep(0.01)


def node_cache(size: int | None, folder: Path | None) -> Cache:
    """Return the cache of the loaders that have this user, state directory and `size`, or the one in `folder`."""
    name = digest(MAGIC, os.geteuid(), str(default_state_dir()), size, folder and str(folder))
    if cache := _held.get(name):
        return cache
    if folder and size != 0:
        cache = Cache(CacheFile.in_folder(folder, size))
    elif size == 0 or sys.platform != "linux":
        cache = Cache(_create(size))
    else:
        cache = _shared(name, size)
    _held[name] = cache
    return cache


def no_cache() -> Cache:
    return Cache(CacheFile.in_memory(mmap.PAGESIZE))


def _leave() -> None:
    """A fork has no thread to answer newcomers, so it must not keep the name alive."""
    for listener in _listeners:
        listener.close()
    _held.clear()


os.register_at_fork(after_in_child=_leave)
