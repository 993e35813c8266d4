"""Times /slice_scatter on 64 MB against a route that only echoes them, and a stream while large requests run.

    python -m benchmarks.scatter

The echo route is added to the product's own application, so both pass through the same server and middleware. The
stream runs in a process of its own; its longest wait for a batch shows whether the event loop was held up.
"""

import http.client
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from fastapi import Request, Response

from dataservice_client import DataLoaderClient, wire
from tests.servers import Server

ROUNDS = 9
STREAM_SECONDS = 5
PATH = "/slice_scatter?dim=1&step=2"
# Python runs this file in each process that has its folder on the path.
WITH_ECHO = """
import sys
if "serve" in sys.orig_argv:
    from benchmarks.scatter import echo
    from dataservice.server.scatter import router
    router.post("/echo")(echo)
"""


async def echo(request: Request) -> Response:
    return Response(await request.body(), media_type=wire.MEDIA_TYPE)


def request(port: int, path: str, body: bytes, media_type: str) -> Callable[[], float]:
    """Return a function that makes the request and gives its seconds."""
    buffer = memoryview(bytearray(1 << 22))

    def timed() -> float:
        connection, start = http.client.HTTPConnection("127.0.0.1", port), time.perf_counter()
        connection.request("POST", path, body, {"Content-Type": media_type})
        with connection.getresponse() as reply:
            assert reply.status == 200, reply.read()
            while reply.readinto(buffer):
                pass
        connection.close()
        return time.perf_counter() - start

    return timed


def stream(url: str) -> None:
    with DataLoaderClient(url, "demo", batch_size=50, transport="http", prefetch=1) as loader:
        list(loader)
        print(flush=True)
        times = [time.perf_counter()]
        while times[-1] - times[0] < STREAM_SECONDS:
            times.extend(time.perf_counter() for _ in loader)
    print(f"{len(times) / (times[-1] - times[0]):6.0f} batches/s, longest wait {np.diff(times).max() * 1e3:4.0f} ms")


def main() -> None:
    x = np.random.default_rng(0).random((4000, 4000), np.float32)
    file = wire.dump({"input": x, "src": x[:, ::2]}, {}), wire.dump({"input": x, "src": x[:, :1]}, {})
    text = json.dumps({"input": x[:750].tolist(), "src": 0}).encode()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "sitecustomize.py").write_text(WITH_ECHO)
        with Server(folder, env={"PYTHONPATH": f"{folder}:{Path(__file__).parents[1]}"}, workers=1) as server:
            work = {
                "echo, 64 MB": request(server.port, "/echo", file[1], wire.MEDIA_TYPE),
                "scatter a column, 64 MB": request(server.port, PATH, file[1], wire.MEDIA_TYPE),
                "scatter 32 MB into 64 MB": request(server.port, PATH, file[0], wire.MEDIA_TYPE),
            }
            rounds = [[timed() for timed in work.values()] for _ in range(ROUNDS)]
            medians = [statistics.median(column) for column in zip(*rounds, strict=True)]
            for name, seconds in zip(work, medians, strict=True):
                print(f"{name:28}{seconds * 1e3:6.0f} ms, {seconds / medians[0]:.2f}× the echo")
            work[f"scatter, {len(text) / 1e6:.0f} MB of JSON"] = request(server.port, PATH, text, "application/json")
            print("A stream beside:")
            for name, timed in {"nothing": lambda: time.sleep(0.1), **work}.items():
                command = [sys.executable, __file__, server.url]
                environment = {"PYTHONPATH": str(Path(__file__).parents[1])}
                with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as reader:
                    assert reader.stdout
                    reader.stdout.readline()
                    while reader.poll() is None:
                        timed()
                    print(f"{name:28}{reader.stdout.read()}", end="")


if __name__ == "__main__":
    stream(sys.argv[1]) if len(sys.argv) > 1 else main()
