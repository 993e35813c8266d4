import json
import re
import shutil
import signal
import subprocess

import numpy as np
import pytest
import safetensors.numpy
import torch
from PIL import Image

from tests.processes import ROOT, ranks, run, run_ranks, session_of, torchrun
from tests.servers import eventually
from tests.texts import write_tokenizer

EXAMPLES = ROOT / "examples"
KILLED_AT_STEP = """
import itertools, os, runpy, signal, sys
from torch.optim.optimizer import register_optimizer_step_post_hook

steps, last = itertools.count(1), int(sys.argv[1])
register_optimizer_step_post_hook(lambda *_: os.kill(os.getpid(), signal.SIGKILL) if next(steps) == last else None)
del sys.argv[:2]
sys.path.insert(0, os.path.dirname(sys.argv[0]))
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    """131 noisy pictures of unequal sizes, each faintly tinted by its class."""
    folder, random = tmp_path_factory.mktemp("images"), np.random.default_rng(0)
    for number in range(131):
        pixels = random.integers(0, 200, (32, 32 + number % 5, 3)) + random.integers(0, 30, 3)
        pixels[..., number % 3] += 20
        (folder / str(number % 3)).mkdir(exist_ok=True)
        Image.fromarray(pixels.astype(np.uint8)).save(folder / str(number % 3) / f"{number}.png")
    return folder


def training(images, checkpoint):
    return EXAMPLES / "train_ddp.py", images, checkpoint, "--epochs", 3, "--batch-size", 4


@pytest.fixture(scope="module")
def checkpoint(images, tmp_path_factory):
    path = tmp_path_factory.mktemp("unbroken") / "checkpoint.pt"
    torchrun(*training(images, path))
    return path


def test_ddp_killed_mid_epoch_resumes_to_the_same_weights(images, checkpoint, tmp_path):
    path = tmp_path / "checkpoint.pt"
    with ranks("-c", KILLED_AT_STEP, 17 + 14, *training(images, path)) as processes:
        assert [process.wait(170) for process in processes] == [-signal.SIGKILL] * 2
        eventually(lambda: not any(map(session_of, processes)))
    assert torch.load(path)["loader"].items() >= {"epoch": 1, "offset": 80, "finished": False}.items()

    assert run_ranks(*training(images, path))[0].startswith("epoch 1, step 17:")
    torch.testing.assert_close(torch.load(path)["model"], torch.load(checkpoint)["model"], rtol=0, atol=0)


def test_distributed_accuracy_equals_that_of_one_process(images, checkpoint):
    alone, together = (run_ranks(EXAMPLES / "evaluate_ddp.py", images, checkpoint, count=n)[0] for n in (1, 2))
    assert alone == together
    assert int(re.match(r"(\d+) of 131 ", alone)[1]) > 65


def test_the_language_model_learns_from_packed_rows(tmp_path):
    lines = (json.dumps({"text": f"the number after {n} is {n + 1}" + "!" * (n % 9)}) for n in range(120))
    (tmp_path / "documents.jsonl").write_text("\n".join(lines))
    write_tokenizer(tmp_path)
    arguments = "documents.jsonl", "tokenizer.json", "--vocabulary", 300, "--length", 64
    printed = run(EXAMPLES / "language_model.py", *arguments, cwd=tmp_path)
    first, _, last = map(float, re.findall(r"loss (\S+)", printed))
    assert last < first / 2


def test_a_served_dataset_of_ones_own_trains_a_model(serve):
    server = serve(EXAMPLES / "own_dataset" / "config.yaml")
    printed = run(EXAMPLES / "own_dataset" / "train.py", server.url)
    assert int(re.search(r"epoch 2: (\d+) of 1000", printed)[1]) > 950
    assert "60 batches" in printed


@pytest.mark.skipif(not shutil.which("curl"), reason="curl is not installed")
def test_curl_gets_the_batch_that_the_client_gets(server, tmp_path):
    subprocess.run(["sh", EXAMPLES / "curl.sh", server.url], cwd=tmp_path, check=True)
    with server.client("demo", batch_size=4, rank=1, world_size=2) as loader:
        expected = next(batch for batch in loader if loader.info.step == 3)
    np.testing.assert_array_equal(
        safetensors.numpy.load_file(tmp_path / "batch.safetensors")["image"], expected["image"]
    )
    assert json.loads((tmp_path / "batch.json").read_text())["batch"]["label"]["data"] == expected["label"].tolist()
    assert "demo" in (tmp_path / "datasets.json").read_text()
    assert (tmp_path / "epoch.frames").stat().st_size > 256 * expected["image"][0].nbytes
