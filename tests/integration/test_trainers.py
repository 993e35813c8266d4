"""Two processes train for two epochs of 11 batches, three to a step; then new ones resume from several steps."""

import itertools
import json
from pathlib import Path

import lightning
import pytest
import torch
import transformers
from lightning.pytorch.callbacks import ModelCheckpoint

from dataservice import DataLoader
from dataservice_client.trainer import OneBehind, TakesLoaders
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


class Unsized(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(torch.randperm(8).tolist())


@pytest.mark.parametrize("step", [1, 3, 4, 6])
@pytest.mark.parametrize("endless", [False, True])
def test_lightning_resumes_a_loader_that_has_no_length_after_the_last_trained_batch(tmp_path, endless, step):
    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight, self.seen = torch.nn.Parameter(torch.ones(())), []

        def training_step(self, batch):
            self.seen.append(batch.tolist())
            return self.weight * batch.sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    def fit(folder, checkpoint=None):
        cyclic = {"dataset": range(8), "sampler": {"type": "CyclicSampler", "args": {"shuffle": True}}}
        loader = DataLoader(batch_size=2, **cyclic if endless else {"dataset": Unsized()})
        saving = ModelCheckpoint(folder, "{step}", every_n_train_steps=1, save_top_k=-1)
        trainer = lightning.Trainer(accelerator="cpu", max_steps=10, callbacks=[saving], logger=False)
        trainer.fit(module := Module(), OneBehind(loader), ckpt_path=checkpoint)
        return module.seen

    assert fit(tmp_path / "unbroken")[step:] == fit(tmp_path / "resumed", tmp_path / "unbroken" / f"step={step}.ckpt")


@pytest.mark.parametrize("restoring", [False, True])
def test_a_trainer_of_ones_own_resumes_a_served_endless_loader(server, tmp_path, restoring):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight, self.seen = torch.nn.Parameter(torch.ones(())), []

        def forward(self, image, label):
            self.seen.append(image.sum().item())
            return {"loss": self.weight * label.sum()}

    class Mine(TakesLoaders, transformers.Trainer):
        pass

    def train(checkpoint=None):
        settings = {"max_steps": 4, "save_steps": 1, "gradient_accumulation_steps": 2, "report_to": "none"}
        arguments = transformers.TrainingArguments(
            tmp_path, use_cpu=True, restore_callback_states_from_checkpoint=restoring, **settings
        )
        sampler = {"type": "CyclicSampler", "args": {"shuffle": True}}
        with server.client("demo", batch_size=100, sampler=sampler, framework="torch") as loader:
            next(iter(loader))
            Mine(model := Model(), arguments, train_dataset=loader).train(checkpoint)
        return model.seen

    unbroken = train()
    assert train(str(tmp_path / "checkpoint-1")) == unbroken[2:]
    assert train(str(tmp_path / "checkpoint-3")) == unbroken[6:]
