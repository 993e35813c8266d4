"""What the three frameworks' jobs share: data that notes its reads, and a model that notes what reaches it."""

import json
import os
import sys
from pathlib import Path

import torch

import dataservice

FOLDER, MODE = Path(sys.argv[1]), sys.argv[2]
SAMPLES, BATCH, ACCUMULATION, EPOCHS = 1000, 48, 3, 2


class Ids(torch.utils.data.Dataset):
    def __init__(self, run):
        self.reads = FOLDER / f"{run}.reads"

    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        with self.reads.open("a") as file:
            file.write(f"{index}\n")
        return {"ids": index, "x": torch.rand(4), "labels": torch.tensor(index / SAMPLES)}


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.linear, self.seen = torch.nn.Linear(4, 1), []

    def forward(self, ids, x, labels):
        if self.training:
            self.seen.append(ids.tolist())
        return {"loss": ((self.linear(x)[:, 0] - labels) ** 2).mean(), "logits": ids}

    def report(self, run, **more):
        weights = [value.tolist() for value in self.parameters()]
        rank = os.environ.get("RANK") or torch.distributed.get_rank()
        (FOLDER / f"{run}.{rank}.json").write_text(json.dumps({"seen": self.seen, "weights": weights, **more}))


def loader_for(run):
    loader = dataservice.DataLoader(Ids(run), BATCH, shuffle=True, num_workers=1)
    len(loader)  # As scripts do for a scheduler, perhaps before there is a process group.
    return loader


def runs():
    """Yield each run's name, and the optimizer step that it resumes from."""
    if MODE == "unbroken":
        yield "unbroken", None
    else:
        yield from ((f"from-{step}", int(step)) for step in MODE.split(","))
