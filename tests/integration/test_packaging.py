import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SERVE_AND_READ = """
import re, subprocess, sys
from pathlib import Path
from dataservice_client import DataLoaderClient, api

command = [Path(sys.executable).with_name("dataservice"), "serve", "--port", "0", "--state-dir", "state"]
with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
    try:
        url = re.search(r"http://\\S+", server.stdout.readline())[0]
        assert sum(len(batch["image"]) for batch in DataLoaderClient(url, "demo-train")) == 500
        assert "<html" in api.call(url, "GET", "/").text
    finally:
        server.terminate()
"""


def install(folder, requirement):
    subprocess.run([sys.executable, "-m", "venv", folder / "env"], check=True)
    subprocess.run([folder / "env/bin/pip", "install", "-q", requirement], check=True, cwd=folder)
    return folder / "env/bin/python"


@pytest.mark.parametrize("form", ["wheel", "git"])
def test_the_package_installs_and_runs_outside_the_checkout(tmp_path, form):
    if form == "wheel":
        subprocess.run([sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", tmp_path, ROOT], check=True)
    python = install(tmp_path, next(tmp_path.glob("*.whl")) if form == "wheel" else f"git+file://{ROOT}")
    subprocess.run([python, "-I", "-c", SERVE_AND_READ], check=True, cwd=tmp_path)


def test_the_client_installs_alone(tmp_path, server):
    code = f"""
import importlib.util
from dataservice_client import DataLoaderClient
assert not any(map(importlib.util.find_spec, ["dataservice", "fastapi", "numba", "PIL"]))
for transport in ("http", "websocket", "shared"):
    loader = DataLoaderClient({server.url!r}, "demo", batch_size=5, transforms=["ToTensor"], transport=transport)
    assert next(iter(loader))["image"].shape == (5, 3, 64, 64)
"""
    subprocess.run([install(tmp_path, ROOT / "clients/python"), "-I", "-c", code], check=True, cwd=tmp_path)
