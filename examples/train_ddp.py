"""Trains on an image folder with DistributedDataParallel. Kill it and run it again: it ends with the same weights.

torchrun --nproc-per-node 2 examples/train_ddp.py IMAGE_DIR checkpoint.pt
"""

import argparse
from pathlib import Path

import torch
from cnn import TRAIN_TRANSFORMS, small_cnn

import dataservice

parser = argparse.ArgumentParser()
parser.add_argument("images")
parser.add_argument("checkpoint", type=Path)
parser.add_argument("--epochs", type=int, default=10)
parser.add_argument("--batch-size", type=int, default=32)
args = parser.parse_args()

torch.distributed.init_process_group("gloo")
torch.manual_seed(0)

# No DistributedSampler: the loader finds its rank, and takes its share.
images = {"type": "ImageFolder", "args": {"root": args.images}}
loader = dataservice.DataLoader(images, args.batch_size, shuffle=True, num_workers=1, transforms=TRAIN_TRANSFORMS)
model = small_cnn(len(loader.dataset.classes))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)

parts = {"model": model, "optimizer": optimizer, "loader": loader}
if args.checkpoint.exists():
    for name, state in torch.load(args.checkpoint).items():
        parts[name].load_state_dict(state)

parallel = torch.nn.parallel.DistributedDataParallel(model)
for epoch in range(loader.state_dict()["epoch"], args.epochs):
    loader.set_epoch(epoch)  # This keeps the place that was loaded.
    for batch in loader:
        loss = torch.nn.functional.cross_entropy(parallel(batch["image"]), batch["label"])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

        done = loader.info.step + 1
        if torch.distributed.get_rank() == 0 and (done % 10 == 0 or done == len(loader)):
            unfinished = args.checkpoint.with_suffix(".part")
            torch.save({name: part.state_dict() for name, part in parts.items()}, unfinished)
            unfinished.replace(args.checkpoint)
            print(f"epoch {epoch}, step {done}: loss {loss.item():.3f}", flush=True)

torch.distributed.destroy_process_group()
