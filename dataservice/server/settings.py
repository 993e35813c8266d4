"""How a server was asked to run."""

import ipaddress
from dataclasses import dataclass, field
from pathlib import Path

from dataservice import limits
from dataservice.config.context import default_state_dir


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower().rstrip(".") == "localhost"


@dataclass(frozen=True)
class Settings:
    """One field for each flag of `dataservice serve`."""

    target: Path | None = None
    overrides: tuple[str, ...] = ()
    host: str = "127.0.0.1"
    port: int = 8000
    workers: int | None = None
    memory: int | None = None
    cache_size: int | None = None
    cache_dir: Path | None = None
    state_dir: Path = field(default_factory=default_state_dir)
    data_roots: tuple[str, ...] = ()
    token: str | None = field(default=None, repr=False)
    read_token: str | None = field(default=None, repr=False)
    tls_cert: Path | None = None
    tls_key: Path | None = None
    max_streams: int = limits.STREAMS
    replica_name: str | None = None
    reload: bool = False
