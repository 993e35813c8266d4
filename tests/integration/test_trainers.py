"""Two processes train for two epochs of 11 batches, three to a step; then new ones resume from several steps."""

import itertools
import json
from pathlib import Path

import pytest

from tests.processes import free_port, run, torchrun

JOBS = Path(__file__).parent / "jobs"
SAMPLES, BATCHES = 1000, 11
BATCHES_BY_STEP = {2: 6, 3: 9, 4: 11, 5: 14}
pytestmark = pytest.mark.timeout(900)


def results(folder, name):
    return [json.loads((folder / f"{name}.{rank}.json").read_text()) for rank in range(2)]


def ids(ranks, start=0, stop=None):
    steps = zip(*(rank["seen"][start:stop] for rank in ranks), strict=True)
    return list(itertools.chain.from_iterable(itertools.chain.from_iterable(steps)))


def check_epochs(ranks):
    first, second = ids(ranks, 0, BATCHES), ids(ranks, BATCHES)
    assert sorted(first) == sorted(second) == list(range(SAMPLES))
    assert first != second
    assert ranks[0]["weights"] == ranks[1]["weights"]


@pytest.fixture(scope="module", params=["lightning", "accelerate", "trainer"])
def folder(request, tmp_path_factory):
    folder, script = tmp_path_factory.mktemp(request.param), JOBS / f"with_{request.param}.py"
    torchrun(script, folder, "unbroken")
    torchrun(script, folder, ",".join(map(str, BATCHES_BY_STEP)))
    return folder


def test_every_sample_reaches_the_model_once_an_epoch_in_a_new_order(folder):
    check_epochs(results(folder, "unbroken"))


@pytest.mark.parametrize("step", BATCHES_BY_STEP)
def test_a_checkpoint_resumes_exactly_and_reads_nothing_again(folder, step):
    unbroken, resumed = results(folder, "unbroken"), results(folder, f"from-{step}")
    assert ids(resumed) == ids(unbroken, BATCHES_BY_STEP[step])
    assert resumed[0]["weights"] == unbroken[0]["weights"]
    assert sorted(map(int, (folder / f"from-{step}.reads").read_text().split())) == sorted(ids(resumed))


def test_lightning_may_spawn_the_processes_itself_and_resume_from_the_end_of_an_epoch(tmp_path):
    run(JOBS / "with_lightning.py", tmp_path, "unbroken", env={"MASTER_PORT": free_port()})
    check_epochs(results(tmp_path, "unbroken"))
    run(JOBS / "with_lightning.py", tmp_path, 4, env={"MASTER_PORT": free_port(), "CHECKPOINTS": "epochs"})
    assert ids(results(tmp_path, "from-4")) == ids(results(tmp_path, "unbroken"), BATCHES)
