"""Runs `dataservice` as a user would."""

import json
import os
import subprocess
import sys

from tests.batches import copy_user_code


def run(*arguments, env=None, **details):
    command = [sys.executable, "-m", "dataservice", *map(str, arguments)]
    details = {"stderr": subprocess.PIPE, **details}
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, env={**os.environ, **(env or {})}, **details)


def run_json(*arguments, status=0):
    done = run(*arguments, "--json")
    assert done.returncode == status, done.stderr
    return json.loads(done.stdout)


def complaint(*arguments):
    """Return the one line that a mistake gets."""
    done = run(*arguments)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1), done.stderr
    return done.stderr


def write_config(folder, **config):
    copy_user_code(folder)
    (folder / "config.yaml").write_text(json.dumps(config, default=str))
    return folder / "config.yaml"
