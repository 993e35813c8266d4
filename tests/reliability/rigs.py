"""Servers under unusual conditions, and ways to look at their processes."""

import os
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path

import psutil

from tests.batches import copy_user_code
from tests.servers import Server

TRANSPORTS = ("http", "websocket", "shared")
MIB = 1 << 20
_PRIVATE_MOUNTS = ["unshare", "--user", "--map-root-user", "--mount", "sh", "-c"]


def hazard(name, **args):
    return {"type": f"hazards.{name}", "args": args}


def with_code(folder):
    folder.mkdir(parents=True, exist_ok=True)
    copy_user_code(folder)
    shutil.copy(Path(__file__).with_name("hazards.py"), folder)
    return folder


def can_mount():
    probe = [*_PRIVATE_MOUNTS, "mount -t tmpfs none /dev/shm"]
    return bool(shutil.which("unshare")) and subprocess.run(probe, capture_output=True).returncode == 0


class Confined(Server):
    """A server started after the shell commands `first`, which with `mounts` affect its own view of the files only."""

    def __init__(self, *args, first, mounts=False, **details):
        script = " && ".join([*map(shlex.join, ([str(word) for word in line] for line in first)), 'exec "$@"'])
        self._prefix = [*(_PRIVATE_MOUNTS if mounts else ["sh", "-c"]), script, "sh"]
        super().__init__(*args, **details)

    def start(self, *, wait=True):
        self._log = self.folder / f".server-{time.monotonic_ns()}.log"
        command = [sys.executable, "-m", "dataservice", "serve", str(self.config), "--port", str(self.port)]
        with self._log.open("w") as log:
            self.process = subprocess.Popen(self._prefix + command + self.flags, stdout=log, stderr=log, env=self.env)
        self.wait_until_ready()

    def inside(self, path):
        return Path(f"/proc/{self.process.pid}/root{path}")


def assert_no_crash_in_the_log(server):
    if "Traceback" in (log := server.log):
        raise AssertionError(log[max(0, log.index("Traceback") - 500) :][:4000])


def family(server):
    process = psutil.Process(server.process.pid)
    return [process, *process.children(recursive=True)]


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def file_bytes(server, name):
    """The memory that the kernel has really given to the server's "batches" or "cache"."""
    for link in Path(f"/proc/{server.process.pid}/fd").iterdir():
        try:
            if f"dataservice-{name}" in os.readlink(link):
                return link.stat().st_blocks * 512
        except FileNotFoundError:
            continue
    raise LookupError(name)


def status_bytes(pid, field, file="status"):
    lines = Path(f"/proc/{pid}/{file}").read_text().splitlines()
    return next(int(line.split()[1]) << 10 for line in lines if line.startswith(f"{field}:"))


def own_bytes(server):
    """The private memory of the server and its workers, with pages that they share counted once."""
    return sum(status_bytes(process.pid, "Pss_Anon", "smaps_rollup") for process in family(server))
