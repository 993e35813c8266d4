"""Runs schemathesis over a server's own OpenAPI spec."""

import subprocess
import sys
from pathlib import Path

from tests.servers import Server

# A valid PATCH may ask for 1,024 workers, so it goes to a pool that nothing uses, and is kept small.
_HOOKS = """
import schemathesis

@schemathesis.hook
def before_call(context, case, kwargs):
    if case.path.startswith("/pools/"):
        case.path_parameters = {"name": "spare"}
        if isinstance(case.body, dict) and isinstance(case.body.get("workers"), int | float | str):
            case.body["workers"] = 1 if str(case.body["workers"]).replace(".", "").isdigit() else case.body["workers"]
    if case.path == "/stream" and isinstance(case.body, dict) and case.body.get("epochs", 1) not in (0, 1):
        case.body["epochs"] = 1 if case.body["epochs"] is None or str(case.body["epochs"])[:1].isdigit() else -1
"""


def fuzz(folder, examples, seed, phases):
    """Return the finished command, and the server's log."""
    config = {
        "datasets": {"demo": {"type": "Demo", "args": {"length": 40, "size": 16}}},
        "loaders": {"demo-train": {"dataset": "demo", "batch_size": 4, "shuffle": True}},
        "pools": {"spare": {"workers": 1}},
    }
    with Server(folder, config) as server:
        (Path(folder) / "hooks.py").write_text(_HOOKS)
        command = [sys.executable, "-c", "from schemathesis.cli import schemathesis as run; run()", "run"]
        command += [f"{server.url}/openapi.json", "--checks=not_a_server_error", f"--max-examples={examples}"]
        command += [f"--seed={seed}", f"--phases={phases}", "--request-timeout=60", "--no-color"]
        command += ["--generation-database=none", "--suppress-health-check=all"]
        env = {**server.env, "SCHEMATHESIS_HOOKS": "hooks"}
        return subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True), server.log
