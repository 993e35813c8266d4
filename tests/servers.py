"""Real `dataservice serve` processes on loopback, for tests and benchmarks."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import httpx

from dataservice_client import DataLoaderClient


class Server:
    """`config` is a dict (written to `folder`), the path of a config or an image folder, or None for the demo."""

    def __init__(self, folder, config=None, *flags, env=None, workers=2, port=0, token=None, wait=True):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        if isinstance(config, dict):
            (self.folder / "config.yaml").write_text(json.dumps(config, default=str))
            config = self.folder / "config.yaml"
        self.config, self.flags, self.port, self.token = config, [str(flag) for flag in flags], port, token
        self.env = {**os.environ, **(env or {}), **({"DATASERVICE_TOKEN": token} if token else {})}
        if workers and "--workers" not in self.flags:
            self.flags += ["--workers", str(workers)]
        if "--state-dir" not in self.flags:
            self.flags += ["--state-dir", str(self.folder / ".state")]
        self.start(wait=wait)

    def start(self, *, wait=True):
        """Start, or after `kill` start again on the same port."""
        self._log = self.folder / f".server-{time.monotonic_ns()}.log"
        target = [str(self.config)] if self.config else []
        command = [sys.executable, "-m", "dataservice", "serve", *target, "--port", str(self.port), *self.flags]
        with self._log.open("w") as log:
            self.process = subprocess.Popen(command, stdout=log, stderr=log, stdin=subprocess.DEVNULL, env=self.env)
        self.url = f"http://127.0.0.1:{self.port}"
        if wait:
            self.wait_until_ready()

    def wait_until_ready(self):
        deadline = time.monotonic() + 150
        while not (found := re.search(r"ready at (https?)://\S+:(\d+)", self.log)):
            if self.process.poll() is not None or time.monotonic() > deadline:
                self.kill()
                raise RuntimeError(f"the server did not start:\n{self.log}")
            time.sleep(0.02)
        self.port = int(found[2])
        self.url = f"{found[1]}://127.0.0.1:{self.port}"

    @property
    def log(self):
        return self._log.read_text(errors="replace")

    def request(self, method, path, **details):
        headers = {"Authorization": f"Bearer {self.token}"} if self.token else {}
        headers |= details.pop("headers", {})
        return httpx.request(method, self.url + path, headers=headers, timeout=120, verify=False, **details)

    def get(self, path, **details):
        """Return the JSON of a request that has to succeed."""
        reply = self.request("GET", path, **details)
        assert reply.is_success, reply.text
        return reply.json()

    def client(self, name, **options):
        return DataLoaderClient(self.url, name, **{"token": self.token, "timeout": 120, **options})

    def worker_pids(self):
        return [worker["pid"] for pool in self.get("/pools") for worker in pool["workers"]]

    def kill(self):
        self.process.kill()
        self.process.wait()

    def stop(self):
        self.process.send_signal(signal.SIGTERM)
        try:
            self.process.wait(15)
        finally:
            self.kill()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()


def eventually(condition, seconds=20):
    """Wait for something that another process does, and return it."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return result
