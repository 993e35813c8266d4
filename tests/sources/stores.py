"""Servers of objects on loopback, for tests and benchmarks."""

import contextlib
import hashlib
import http.server
import json
import socket
import subprocess
import threading
import time
from pathlib import Path
from urllib.parse import unquote

import httpx

_KEY, _SECRET = "test", "test-secret"


def s3_environment(endpoint):
    """Explicit credentials, so that no client looks for a metadata service."""
    return {
        "AWS_ACCESS_KEY_ID": _KEY,
        "AWS_SECRET_ACCESS_KEY": _SECRET,
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ENDPOINT_URL_S3": endpoint,
        "AWS_REGION": "us-east-1",
    }


def _free_ports(count):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


class Seaweed:
    """A real S3 server with one bucket, `data`. It holds back its first real write until it has run for 15 s."""

    def __init__(self, folder, program="weed"):
        from obstore.store import S3Store

        identity = {"name": "test", "credentials": [{"accessKey": _KEY, "secretKey": _SECRET}], "actions": ["Admin"]}
        (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        flags = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
        self._ports = ports = dict(zip(flags, _free_ports(len(flags)), strict=True))
        settings = {
            **ports,
            **dict.fromkeys(("ip", "ip.bind", "s3.ip.bind"), "127.0.0.1"),
            "master.telemetry": "false",
            "master.peers": "none",
            "master.volumeSizeLimitMB": 1024,
            "volume.max": 100,
            "s3": "true",
            "s3.port.iceberg": 0,
            "s3.config": "s3.json",
            "s3.localSocket": "s3.sock",
            "filer.localSocket": "filer.sock",
            "dir": folder,
        }
        command = [program, "server", *(f"-{name}={value}" for name, value in settings.items())]
        with (folder / "log").open("w") as log:
            self.process = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log, env={"HOME": str(folder)})
        self.port = ports["s3.port"]
        self.endpoint = f"http://127.0.0.1:{self.port}"
        self.store = S3Store(
            "data",
            endpoint=self.endpoint,
            access_key_id=_KEY,
            secret_access_key=_SECRET,
            region="us-east-1",
            client_options={"allow_http": True},
            retry_config={"max_retries": 0},
        )
        deadline = time.monotonic() + 90
        while not self._takes_objects():
            if self.process.poll() is not None or time.monotonic() > deadline:
                self.stop()
                raise RuntimeError(f"SeaweedFS did not start:\n{(folder / 'log').read_text()[-3000:]}")
            time.sleep(0.1)

    def _takes_objects(self):
        from obstore.exceptions import BaseError

        try:
            httpx.post(f"http://127.0.0.1:{self._ports['filer.port']}/buckets/data/", trust_env=False)
            self.store.put("ready", b"yes")
        except (httpx.HTTPError, BaseError, OSError):
            return False
        return True

    def put(self, prefix, files):
        for name, contents in files.items():
            self.store.put(f"{prefix}/{name}", contents.encode() if isinstance(contents, str) else contents)
        return f"s3://data/{prefix}"

    def stop(self):
        self.process.kill()
        self.process.wait()
        for port in self._ports.values():  # It makes these whatever it is told, and a killed server leaves them.
            for path in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
                path.unlink(missing_ok=True)


class Site(http.server.ThreadingHTTPServer):
    """Serves a folder with ranges and ETags, which is also enough of S3 for reads. It can be told to misbehave."""

    request_queue_size = 128

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder, self.url = Path(folder), f"http://127.0.0.1:{self.server_port}"
        self.requests, self.redirects, self.faults = [], {}, []
        self.ranges, self.barrier = True, None
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def handle_error(self, *_):
        pass  # Clients hang up on replies that they do not want.


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        site, path = self.server, unquote(self.path.partition("?")[0])
        site.requests.append((path, self.headers["Range"]))
        if site.barrier:
            site.barrier.wait(30)
        fault, file = site.faults.pop() if site.faults else None, site.folder / path[1:]
        if isinstance(fault, int):
            return self._reply(fault)
        if path in site.redirects:
            return self._reply(302, Location=site.redirects[path])
        if not file.is_file():
            return self._reply(404)
        data = file.read_bytes()
        headers = {"ETag": f'"{hashlib.md5(data).hexdigest()}"', "Last-Modified": self.date_time_string(0)}
        if not site.ranges or not self.headers["Range"]:
            return self._reply(200, data, fault, **headers)
        first, _, last = self.headers["Range"].removeprefix("bytes=").partition("-")
        first, last = int(first), min(int(last or len(data)), len(data) - 1)
        if first > last:
            return self._reply(416, **{"Content-Range": f"bytes */{len(data)}"})
        headers["Content-Range"] = f"bytes {first}-{last}/{len(data)}"
        return self._reply(206, data[first : last + 1], fault, **headers)

    do_HEAD = do_GET

    def _reply(self, status, body=b"", fault=None, **headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[: len(body) // 2] if fault == "cut" else body)
        self.close_connection = fault == "cut"

    def log_message(self, *_):
        pass
