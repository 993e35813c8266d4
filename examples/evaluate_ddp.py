"""Scores a checkpoint of train_ddp.py. Each image counts once, so any number of processes gives the same accuracy.

torchrun --nproc-per-node 2 examples/evaluate_ddp.py IMAGE_DIR checkpoint.pt
"""

import sys

import torch
from cnn import TEST_TRANSFORMS, small_cnn

import dataservice

folder, checkpoint = sys.argv[1:]
torch.distributed.init_process_group("gloo")

# The loop has no collective in it, so the ranks need not take the same number of steps.
images = {"type": "ImageFolder", "args": {"root": folder}}
loader = dataservice.DataLoader(images, batch_size=64, transforms=TEST_TRANSFORMS, tail="uneven")
model = small_cnn(len(loader.dataset.classes)).eval()
model.load_state_dict(torch.load(checkpoint)["model"])

counts = torch.zeros(2, dtype=torch.int64)
with torch.no_grad():
    for batch in loader:
        counts[0] += (model(batch["image"]).argmax(1) == batch["label"]).sum()
        counts[1] += len(batch["label"])

torch.distributed.all_reduce(counts)
if torch.distributed.get_rank() == 0:
    right, total = counts.tolist()
    print(f"{right} of {total} are right: {right / total:.2%}")
torch.distributed.destroy_process_group()
