"""The example reader shares no code with the project, so it shows that docs/http-api.md is enough for a client."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.batches import TO_FLOAT, copy_user_code, user
from tests.servers import eventually

pytestmark = pytest.mark.skipif(not shutil.which("node"), reason="there is no node on PATH")
READER = Path(__file__).parents[1] / "examples/read_stream.mjs"


def start(server, name, **options):
    env = {**os.environ, "DATASERVICE_TOKEN": server.token or ""}
    command = ["node", READER, server.url, name, json.dumps(options)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, env=env)


def read(server, name, **options):
    printed, complaint = start(server, name, **options).communicate()
    return [json.loads(line) for line in printed.splitlines()], complaint


def test_node_gets_the_batches_that_python_gets(server):
    options = {"batch_size": 96, "transforms": TO_FLOAT}
    steps, _ = read(server, "demo-train", **options)
    with server.client("demo-train", **options) as loader:
        for step, batch in zip(steps, loader, strict=True):
            assert (step["step"], step["indices"]) == (loader.info.step, loader.info.indices.tolist())
            for name, array in batch.items():
                assert step["batch"][name]["shape"] == list(array.shape)
                assert step["batch"][name]["data"] == pytest.approx(array.sum(dtype="f8"), rel=1e-9)


def test_node_rebuilds_structure_and_reports_errors(lab):
    (step,), _ = read(lab, "structured", batch_size=4)
    batch = dict(step["batch"])
    assert (batch["text"][3], batch["raw"], batch["point"][0]["data"]) == ("<b>3</b> 猫\n", [0, 1, 2, 3], 6)
    steps, complaint = read(lab, "raising", batch_size=8)
    assert len(steps) == 2
    assert complaint.startswith("SampleError: sample 17")
    assert read(lab, "absent")[1].startswith("NotFound")


def test_node_resumes_after_the_server_is_killed(serve, tmp_path):
    copy_user_code(tmp_path)
    stuck = user("Faulty", length=40, bad=[30], how="hang", once=tmp_path / "hung")
    server = serve({"datasets": {"stuck": stuck}}, token="secret")
    with start(server, "stuck", batch_size=10) as reader:
        lines = [reader.stdout.readline()]
        eventually((tmp_path / "hung").exists)
        server.kill()
        server.start()
        lines += reader.stdout.readlines()
    assert reader.returncode == 0
    assert [index for line in lines for index in json.loads(line)["indices"]] == list(range(40))
