"""Runs training scripts as real processes, on loopback only, and looks at what they leave."""

import contextlib
import os
import socket
import subprocess
import sys
import textwrap
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parents[1]
OFFLINE = {
    "MASTER_ADDR": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "HF_HUB_OFFLINE": "1",
    "HF_DATASETS_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "DO_NOT_TRACK": "1",
    "JAX_PLATFORMS": "cpu",
}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as sock:
        return sock.getsockname()[1]


def environment(**more):
    return {**os.environ, **OFFLINE, **{name: str(value) for name, value in more.items()}}


def write_script(folder, text, name="script.py"):
    (folder / name).write_text(textwrap.dedent(text))
    return folder / name


@contextlib.contextmanager
def started(*arguments, env=None, **details):
    """Start Python in a session of its own, with pipes. Whatever is left of that session ends with the block."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, **details}
    command = [sys.executable, *map(str, arguments)]
    with subprocess.Popen(command, env=environment(**env or {}), start_new_session=True, **pipes) as process:
        try:
            yield process
        finally:
            for member in session_of(process):
                with contextlib.suppress(psutil.NoSuchProcess):
                    member.kill()


def session_of(process):
    """Return the living processes that descend from one that `started` started, orphans included."""
    members = []
    for pid in psutil.pids():
        with contextlib.suppress(OSError, psutil.Error):
            if os.getsid(pid) == process.pid and (member := psutil.Process(pid)).status() != psutil.STATUS_ZOMBIE:
                members.append(member)
    return members


def run(*arguments, env=None, **details):
    """Run Python to a successful end, and return what it printed."""
    with started(*arguments, env=env, stderr=subprocess.PIPE, **details) as process:
        output, errors = process.communicate(timeout=600)
    assert process.returncode == 0, output + errors
    return output


@contextlib.contextmanager
def ranks(*arguments, count=2, **details):
    """Start a script once for each rank, with the variables that torchrun sets."""
    shared = {"WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count, "MASTER_PORT": free_port()}
    with contextlib.ExitStack() as stack:
        places = ({**shared, "RANK": rank, "LOCAL_RANK": rank} for rank in range(count))
        yield [stack.enter_context(started(*arguments, env=place, **details)) for place in places]


def run_ranks(*arguments, count=2, **details):
    """Return what each rank printed."""
    with ranks(*arguments, count=count, **details) as processes:
        outputs = [process.communicate(timeout=600)[0] for process in processes]
    assert [process.returncode for process in processes] == [0] * count, outputs
    return outputs


def torchrun(*arguments, count=2):
    place = ["--nproc-per-node", count, "--master-addr", "127.0.0.1", "--master-port", free_port()]
    return run("-m", "torch.distributed.run", *place, "--local-addr", "127.0.0.1", *arguments)
