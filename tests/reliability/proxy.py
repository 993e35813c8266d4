"""A relay on loopback that cuts, silences or slows a server's replies at an exact byte, on any transport."""

import contextlib
import os
import re
import secrets
import socket
import struct
import threading
import time

from dataservice_client import DataLoaderClient


def _spawn(target, *args):
    threading.Thread(target=target, args=args, daemon=True).start()


class Proxy:
    """`rate` is bytes a second. Same-host clients are led through it too, by renaming the socket in their ticket."""

    def __init__(self, server, rate=None):
        self._server, self.rate = server, rate
        self._lock, self._sockets = threading.Lock(), set()
        self._left, self._how = None, None
        self.faults = self.relayed = 0
        self._name, self._servers_name = f"dataservice-{secrets.token_hex(16)}".encode(), None
        tcp, local = socket.create_server(("127.0.0.1", 0)), socket.socket(socket.AF_UNIX)
        local.bind(b"\0" + self._name)
        local.listen()
        self.url = f"{server.url.partition(':')[0]}://127.0.0.1:{tcp.getsockname()[1]}"
        for listener in (tcp, local):
            self._sockets.add(listener)
            _spawn(self._accept, listener)

    def client(self, name, **options):
        return DataLoaderClient(self.url, name, **{"token": self._server.token, "timeout": 120, **options})

    def fail_after(self, count, how="cut"):
        """Let `count` more bytes reach the client, then "cut", "reset" or "silence" the connection that they are on."""
        with self._lock:
            self._left, self._how = count, how

    @property
    def armed(self):
        return self._left is not None

    def _accept(self, listener):
        with contextlib.suppress(OSError):
            while True:
                _spawn(self._relay, listener.accept()[0])

    def _relay(self, client):
        local = client.family == socket.AF_UNIX
        with client, socket.socket(client.family) as upstream, contextlib.suppress(OSError):
            self._sockets.update((client, upstream))
            try:
                upstream.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 128 << 10)
                for sock in () if local else (client, upstream):
                    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                upstream.connect(b"\0" + self._servers_name if local else ("127.0.0.1", self._server.port))
                asking = threading.Thread(target=self._ask, args=(client, upstream), daemon=True)
                asking.start()
                how = self._answer(upstream, client)
                if how == "silence":
                    asking.join()
                elif how == "reset":
                    client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            finally:
                self._sockets.difference_update((client, upstream))
                client.shutdown(socket.SHUT_RD)  # Wakes `_ask`, whose read would keep the socket open.

    def _ask(self, client, upstream):
        with contextlib.suppress(OSError):
            while data := client.recv(1 << 16):
                upstream.sendall(data)
        with contextlib.suppress(OSError):
            upstream.shutdown(socket.SHUT_RDWR)

    def _answer(self, upstream, client):
        while True:
            data, fds, *_ = socket.recv_fds(upstream, 1 << 16, 1)
            if not data:
                return None
            if found := len(data) < 1000 and re.search(rb'"socket":"(dataservice-\w{32})"', data):
                self._servers_name, data = found[1], data.replace(found[1], self._name)
            how = None
            with self._lock:
                if self._left is not None and self._left < len(data):
                    data, how, self._left = data[: self._left], self._how, None
                    self.faults += 1
                elif self._left is not None:
                    self._left -= len(data)
                self.relayed += len(data)
            try:
                client.sendall(data[socket.send_fds(client, [data], fds) :] if fds and data else data)
            finally:
                for fd in fds:
                    os.close(fd)
            if how:
                return how
            if self.rate:
                time.sleep(len(data) / self.rate)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for sock in list(self._sockets):
            with contextlib.suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)
            sock.close()
