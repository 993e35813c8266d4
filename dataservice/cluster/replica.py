"""The Ray actor that keeps one ordinary server running on its node."""

import os
import re
import subprocess
import sys
import tempfile
import threading
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, NamedTuple

import ray

from dataservice.cluster import shipping
from dataservice.engine.budget import memory_limit
from dataservice.engine.store import write_durably

PACKED = "packed"
_RESTART_SECONDS = 5.0
_NOT_INHERITED = ("RAY", "REPLICAS", "SET", "RELOAD", "PUBLIC_URL", "TOKEN", "READ_TOKEN")


@dataclass(frozen=True)
class Launch:
    """What the replicas have in common. `flags` are those of `dataservice serve`, by their names in Python."""

    name: str
    workers: int
    folders: tuple[Path, ...]
    base: Path
    flags: dict[str, Any] = field(repr=False)


class State(NamedTuple):
    url: str | None = None
    peers: int = 0
    failure: str | None = None
    """Why the server ended, if it has since the last report."""


class Replica:
    """The server is a process of its own because it forks workers, which one with Ray's threads must not."""

    def __init__(self, launch: Launch, number: int) -> None:
        folder = Path(tempfile.mkdtemp(dir=Path.cwd()))  # Ray removes its working directory with the job.
        self._config = shipping.unpack(Path(PACKED), folder / "code", launch.folders)
        self._cwd = launch.base if launch.base.is_dir() else folder
        self._peers_file = folder / "peers"
        self._peers: list[str] = []
        self._address = ray.util.get_node_ip_address()
        self._variables = self._environment(launch, number)
        self._start()

    def _environment(self, launch: Launch, number: int) -> dict[str, str]:
        """Flags travel as variables, which keeps the token out of the process list."""
        name = f"{launch.name}-{number}"
        flags = {"host": self._address, **launch.flags}
        flags |= {"replica_name": name, "workers": launch.workers, "peers_file": self._peers_file}
        flags["port"] = flags["port"] and flags["port"] + number
        flags["data_root"] = ",".join(flags.pop("data_roots", ()))
        if "cache_dir" in flags:
            flags["cache_dir"] = Path(flags["cache_dir"], name)
        if "memory" not in flags and "cache_size" not in flags:  # Its share of the node, by the CPUs that it holds.
            here = ray.get_runtime_context().get_node_id()
            cpus = next(node["Resources"]["CPU"] for node in ray.nodes() if node["NodeID"] == here)
            flags["memory"] = int(memory_limit() / 2 * launch.workers / cpus)
        inherited = {key: value for key, value in os.environ.items() if key not in _variables(_NOT_INHERITED)}
        return inherited | dict(zip(_variables(flags), map(str, flags.values()), strict=True))

    def _start(self) -> None:
        self._url: str | None = None
        self._last_line, self._reported, self._started_at = "", False, time.monotonic()
        self._server = subprocess.Popen(
            [sys.executable, "-P", "-m", "dataservice.cluster.tied", str(os.getpid()), "serve", str(self._config)],
            cwd=self._cwd,
            env=self._variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
        self._listener = threading.Thread(target=self._listen, args=(self._server.stdout,), daemon=True)
        self._listener.start()

    def _listen(self, output: IO[str]) -> None:
        """Pass the server's log on to Ray's, less its welcome."""
        welcome = False
        with output:
            for line in output:
                if ready := re.match(r"dataservice is ready at (https?)://(\S+):(\d+)", line):
                    host = f"[{self._address}]" if ":" in self._address else self._address
                    everywhere = self._variables["DATASERVICE_HOST"] in ("0.0.0.0", "::")
                    self._url = f"{ready[1]}://{host if everywhere else ready[2]}:{ready[3]}"
                welcome = bool(ready) or (welcome and line.startswith(("  ", "In ")))
                if not welcome and line.strip():
                    self._last_line = line.strip()
                    print(line, end="", file=sys.stderr, flush=True)

    def check(self, peers: list[str]) -> State:
        """Take the current list of replicas, and start the server again if it has ended."""
        if peers != self._peers:
            write_durably(self._peers_file, "\n".join(peers).encode())
            self._peers = peers
        if self._server.poll() is None:
            return State(self._url, len(peers))
        if not self._reported:
            self._reported = True
            self._listener.join(1)
            return State(
                failure=f"it ended on {self._address} with status {self._server.returncode}: {self._last_line}"
            )
        if time.monotonic() - self._started_at > _RESTART_SECONDS:
            self._start()
        return State()


def _variables(flags: Any) -> list[str]:
    return [f"DATASERVICE_{name.upper()}" for name in flags]
