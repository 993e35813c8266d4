"""Trains on a dataset of your own that a server runs. This side needs only the client.

dataservice serve examples/own_dataset/config.yaml
python examples/own_dataset/train.py http://127.0.0.1:8000
"""

import sys

import torch

from dataservice_client import DataLoaderClient

torch.manual_seed(0)
model = torch.nn.Linear(64, 4)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

with DataLoaderClient(sys.argv[1], "train", framework="torch") as loader:
    for epoch in range(3):
        right = 0
        for waves, labels in loader:
            logits = model(waves)
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(logits, labels).backward()
            optimizer.step()
            right += (logits.argmax(1) == labels).sum().item()
        print(f"epoch {epoch}: {right} of 1000 are right")
    print(loader.stats)
