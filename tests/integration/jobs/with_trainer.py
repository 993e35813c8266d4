import pytest
from common import ACCUMULATION, BATCH, EPOCHS, FOLDER, Ids, Model, loader_for, runs
from transformers import TrainingArguments

import dataservice
from dataservice_client import ConfigError, StateMismatch
from dataservice_client.trainer import Trainer


def trainer_for(run, step, **changes):
    settings = {"gradient_accumulation_steps": ACCUMULATION, "save_strategy": "no" if step else "steps", **changes}
    arguments = TrainingArguments(
        FOLDER, use_cpu=True, ddp_backend="gloo", num_train_epochs=EPOCHS, save_steps=1, report_to="none", **settings
    )
    return Trainer(Model(), arguments, train_dataset=loader_for(run))


for run, step in runs():
    trainer = trainer_for(run, step)
    trainer.train(resume_from_checkpoint=step and str(FOLDER / f"checkpoint-{step}"))
    trainer.model.report(run)

if step:
    with pytest.raises(StateMismatch, match="an epoch had 4 but now has 6"):
        trainer_for("other", step, gradient_accumulation_steps=2).train(str(FOLDER / f"checkpoint-{step}"))
else:
    odd = dataservice.DataLoader([Ids("other")[index] for index in range(101)], BATCH, tail="pad")
    for _ in range(2):
        assert trainer.predict(odd).predictions.tolist() == list(range(101))
    trainer.compute_metrics = lambda result: {"count": len(result.predictions)}
    assert trainer.evaluate(odd)["eval_count"] == 101
    with pytest.raises(ConfigError, match="tail='pad'"):
        trainer.evaluate(dataservice.DataLoader(odd.dataset, BATCH))
trainer.accelerator.end_training()
