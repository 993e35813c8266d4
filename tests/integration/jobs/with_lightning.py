import os

import lightning
import torch
from common import ACCUMULATION, EPOCHS, FOLDER, Model, loader_for, runs
from lightning.pytorch.callbacks import ModelCheckpoint


class Module(lightning.LightningModule):
    def __init__(self, run):
        super().__init__()
        self.model, self.run = Model(), run

    def training_step(self, batch):
        return self.model(**batch)["loss"]

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)

    def on_train_end(self):
        self.model.report(self.run)


if __name__ == "__main__":
    saved = FOLDER / os.environ.get("CHECKPOINTS", "")
    for run, step in runs():
        saving = [
            ModelCheckpoint(FOLDER, "{step}", every_n_train_steps=1, save_top_k=-1),
            ModelCheckpoint(FOLDER / "epochs", "{step}", save_top_k=-1),
        ]
        trainer = lightning.Trainer(
            accelerator="cpu",
            devices=2,
            strategy="ddp" if "RANK" in os.environ else "ddp_spawn",
            max_epochs=EPOCHS,
            accumulate_grad_batches=ACCUMULATION,
            callbacks=[] if step else saving,
            enable_checkpointing=not step,
            logger=False,
            enable_progress_bar=False,
        )
        trainer.fit(Module(run), loader_for(run), ckpt_path=step and saved / f"step={step}.ckpt")
