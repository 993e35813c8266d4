"""Runs a service on uvicorn, from the first socket to the last worker."""

import asyncio
import contextlib
import gc
import resource
import signal
import socket
from collections.abc import Callable, Iterator
from typing import Any

import uvicorn
import uvloop

from dataservice import limits
from dataservice.engine.budget import tune_malloc
from dataservice.engine.loading import library_build
from dataservice.server.app import create_app
from dataservice.server.connections import Http, websocket_protocol
from dataservice.server.reloading import reload_on_edits
from dataservice.server.service import Service
from dataservice.transforms.fused import warm
from dataservice_client.errors import ConfigError

_DRAIN_SECONDS = 3


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # `_serve` handles them, and exits with status 0.


def _bind(host: str, port: int) -> socket.socket:
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        sock = socket.socket(family, kind, protocol)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        # Connections inherit these, so that a host that vanishes without a word does not keep its place for ever.
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in (("TCP_KEEPIDLE", 60), ("TCP_KEEPINTVL", 10), ("TCP_KEEPCNT", 6)):
            if hasattr(socket, option):
                sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)
        sock.bind(address)
    except OSError as error:
        raise ConfigError(f"cannot listen on {host} port {port}: {error.strerror}; see --host and --port") from error
    return sock


def run(service: Service, on_ready: Callable[[], None]) -> None:
    """Serve until SIGTERM or SIGINT. Call this on the main thread."""
    settings = service.settings
    with contextlib.suppress(ValueError, OSError):
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most if 0 < most < 1 << 16 else 1 << 16, most))
    config = uvicorn.Config(
        create_app(service),
        http=Http,
        ws=websocket_protocol(service.intake),
        ws_max_size=limits.JSON_BODY_BYTES,
        # Compression would cut the rate to a thirtieth, and pings time out behind bulk data or a paused trainer.
        ws_per_message_deflate=False,
        ws_ping_interval=None,
        lifespan="off",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        timeout_graceful_shutdown=_DRAIN_SECONDS + 2,
        ssl_certfile=settings.tls_cert,
        ssl_keyfile=settings.tls_key,
    )
    try:
        config.load()
    except OSError as error:
        raise ConfigError(f"cannot use --tls-cert and --tls-key: {error}") from error
    with _bind(settings.host, settings.port) as sock:
        service.port = sock.getsockname()[1]
        warm()  # Before the workers are forked, so that they share one copy of the kernels and start at once.
        library_build()
        tune_malloc(map_from=4 << 20, keep=32 << 20)
        gc.freeze()
        uvloop.run(_serve(service, _Server(config), sock, on_ready))


async def _serve(service: Service, server: _Server, sock: socket.socket, on_ready: Callable[[], None]) -> None:
    loop, engine = asyncio.get_running_loop(), service.engine

    def cut_connections() -> None:
        for connection in list(server.server_state.connections):
            connection.transport.abort()

    def stop() -> None:
        server.should_exit = True
        engine.drain()
        loop.call_later(_DRAIN_SECONDS, cut_connections)

    async def prepare() -> None:
        await service.prepare()
        on_ready()
        if service.settings.reload:
            await reload_on_edits(service)

    def check(task: asyncio.Task[Any]) -> None:
        if not task.cancelled() and task.exception():
            stop()

    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, stop)
    service.configure_pools(service.loaded.config)
    tasks = [asyncio.create_task(work) for work in (engine.watch(), service.tickets.listen(), prepare())]
    for task in tasks:
        task.add_done_callback(check)
    try:
        await server.serve([sock])
    finally:
        for task in tasks:
            task.cancel()
        results = await asyncio.gather(*tasks, return_exceptions=True)
        await engine.close()
    for result in results:
        if isinstance(result, Exception):
            raise result
