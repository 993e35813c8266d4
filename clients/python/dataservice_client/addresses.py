"""Where replicas may be: the URLs that a client was given, their DNS addresses, and the peers that they name."""

import contextlib
import ipaddress
import socket
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from .endpoint import Endpoint
from .errors import ConfigError

MAX_REPLICAS = 1024


def _is_name(endpoint: Endpoint) -> bool:
    try:
        ipaddress.ip_address(endpoint.host)
    except ValueError:
        return True
    return False


def _resolve(endpoint: Endpoint) -> list[Endpoint]:
    """Return an endpoint for each address. A name that does not resolve is kept, so that connecting says why."""
    if not _is_name(endpoint):
        return [endpoint]
    try:
        found = {str(each[4][0]) for each in socket.getaddrinfo(endpoint.host, endpoint.port, type=socket.SOCK_STREAM)}
    except (OSError, UnicodeError):
        return [endpoint]
    if found <= {"127.0.0.1", "::1"}:
        return [endpoint]
    return [replace(endpoint, address=address) for address in sorted(found)]


class Addresses:
    """What a loader remembers of its servers from one stream to the next."""

    def __init__(self, given: list[Endpoint]) -> None:
        self.given = given
        self.peers: list[Endpoint] = []
        self.silent: set[Endpoint] = set()
        """Those that failed when last tried, which a new stream does not wait for."""
        self.agreed: dict[str, Any] | None = None
        """What the latest stream's replicas had in common."""
        self._names = any(map(_is_name, given))

    @property
    def may_change(self) -> bool:
        return self._names or bool(self.peers)

    def learn(self, teller: Endpoint, facts: Mapping[str, Any]) -> bool:
        """Note the peers in an `open` frame, and say whether they are news. They never get the client's own token."""
        peers, given = [], {endpoint.parts for endpoint in self.given}
        for url in (facts.get("peers") or [])[:MAX_REPLICAS]:
            with contextlib.suppress(ConfigError):
                peer = Endpoint(str(url), facts.get("peer_token"), teller.ca_file)
                peers.append(next(e for e in self.given if e.parts == peer.parts) if peer.parts in given else peer)
        news = bool(peers) and peers != self.peers
        self.peers = peers or self.peers
        return news

    def resolve(self) -> dict[Endpoint, bool]:
        """Return every place to try, and whether the client was given it. This may wait for DNS."""
        found = {place: True for endpoint in self.given for place in _resolve(endpoint)}
        for peer in self.peers:
            if peer not in self.given:
                found |= dict.fromkeys(_resolve(peer), False)
        return dict(list(found.items())[:MAX_REPLICAS])
