"""Sends a server requests made from its OpenAPI spec, and from the signatures of its components."""

import json
import pkgutil
import random
import subprocess
import sys
from pathlib import Path

import httpx

from dataservice.config.builtin import BUILTIN
from dataservice.config.registry import parameters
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


_USUAL = [
    1,
    2,
    8,
    0.5,
    True,
    None,
    [8, 8],
    [0.1, 0.9],
    [0.5] * 3,
    "label",
    "image",
    ["label"],
    [0, 1, 2],
    "photos",
    ["photos"],
]
_ODD = [
    0,
    -1,
    2**31,
    2**63,
    2**70,
    1e-320,
    1e308,
    float("nan"),
    "",
    "\ud800",
    "{0}",
    [],
    {},
    [[]],
    [0, 0],
    [2, 1],
    [-5, 300],
]
_ODD += [[1e308] * 2, [2**62], [None], {"type": "RandomSampler"}, [{"type": "ToTensor"}], [1] * 4, 300, 1000]


def odd_components(server, count, seed):
    """Return the replies of 500 and above to built-in components with odd arguments, which the spec cannot suggest.

    The server needs a small dataset `photos`.
    """
    draw, failures = random.Random(seed), []

    def component(kind):
        name = draw.choice(sorted(BUILTIN[kind]))
        known = parameters(pkgutil.resolve_name(BUILTIN[kind][name]))
        chosen = [key for key, (each, _) in known.items() if each.default is each.empty or draw.random() < 0.25]
        return {"type": name, "args": {key: draw.choice(draw.choice([_USUAL, _USUAL, _ODD])) for key in chosen}}

    with httpx.Client(base_url=server.url, timeout=120) as client:
        for _ in range(count):
            kind = draw.choice(["transform"] * 4 + ["sampler", "sampler", "collate_fn", "batch_transform", "dataset"])
            options = {"batch_size": 2, "transforms": [{"type": "Resize", "args": {"size": [16, 16]}}]}
            if kind == "dataset":
                method, path, body = "PUT", "/datasets/odd", component(kind)
            else:
                method, path, body = "PUT", "/loaders/odd", {"dataset": "photos", **options}
                if kind.endswith("transform"):
                    body[f"{kind}s"] = [*body.get(f"{kind}s", []), component(kind)]
                else:
                    body[kind] = component(kind)
            reply = client.request(method, path, content=json.dumps(body))
            if reply.is_success:
                reply = client.get(f"{path}/{'samples' if kind == 'dataset' else 'batches'}/0")
            if reply.status_code >= 500:
                failures.append((body, reply.text))
    return failures
