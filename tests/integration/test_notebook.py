import os
import signal

import psutil
import pytest
from jupyter_client.manager import KernelManager

from tests.servers import eventually

FIRST_CELL = """
import time, dataservice

class Cells:
    seconds = 0

    def __len__(self):
        return 4

    def __getitem__(self, index):
        print("reading", index, flush=True)
        time.sleep(self.seconds)
        return index

loader = dataservice.DataLoader(Cells(), 2, num_workers=2)
assert [batch.tolist() for batch in loader] == [[0, 1], [2, 3]]
"""


@pytest.fixture
def kernel(tmp_path, monkeypatch):
    for name in ("JUPYTER_RUNTIME_DIR", "IPYTHONDIR"):
        monkeypatch.setenv(name, str(tmp_path))
    owner = KernelManager(ip="127.0.0.1")
    owner.start_kernel()
    client = owner.client()
    client.start_channels()
    client.wait_for_ready(120)
    yield owner, client
    client.stop_channels()
    owner.shutdown_kernel(now=True)


def test_a_notebook_defines_reads_interrupts_and_restarts(kernel):
    owner, client = kernel
    process = psutil.Process(owner.provisioner.pid)

    def cell(code, on_output=lambda _: None):
        reply = client.execute_interactive(code, timeout=120, output_hook=on_output)["content"]
        return reply.get("ename", "ok")

    assert cell(FIRST_CELL) == "ok"
    assert cell("assert [batch.tolist() async for batch in loader] == [[0, 1], [2, 3]]") == "ok"

    interrupted = []

    def interrupt_once(message):
        if "reading" in message["content"].get("text", "") and not interrupted:
            interrupted.append(owner.interrupt_kernel())

    assert cell("Cells.seconds = 100; list(loader)", interrupt_once) == "KeyboardInterrupt"
    eventually(lambda: not process.children())
    assert cell("Cells.seconds = 0; assert len(list(loader)) == 2") == "ok"

    assert cell("kept = dataservice.DataLoader(Cells(), num_workers=2, persistent_workers=True); list(kept)") == "ok"
    eventually(lambda: len(process.children(recursive=True)) == 3)
    children = process.children(recursive=True)
    os.kill(process.pid, signal.SIGKILL)
    eventually(lambda: not any(map(is_alive, children)))


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
