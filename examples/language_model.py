"""Trains a tiny language model on documents that are tokenised and packed into rows of one length.

python examples/language_model.py documents.jsonl tokenizer.json --text "{question} {answer}"
"""

import argparse

import torch
from torch import nn

import dataservice

parser = argparse.ArgumentParser()
parser.add_argument("documents")
parser.add_argument("tokenizer")
parser.add_argument("--text", default="{text}", help="a template of each line's fields")
parser.add_argument("--vocabulary", type=int, default=50257, help="the number of tokens; by default GPT-2's")
parser.add_argument("--length", type=int, default=256)
parser.add_argument("--epochs", type=int, default=3)
args = parser.parse_args()

loader = dataservice.DataLoader(
    {"type": "Jsonl", "args": {"path": args.documents}},
    batch_size=8,
    shuffle=True,
    num_workers=1,
    transforms=[{"type": "Tokenize", "args": {"tokenizer": args.tokenizer, "completion": args.text, "eos": False}}],
    pack={"length": args.length, "overlong": "split"},
)


class Model(nn.Module):
    def __init__(self, vocabulary, width=64):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocabulary, width), nn.Embedding(args.length, width)
        self.layer = nn.TransformerEncoderLayer(width, 1, 4 * width, dropout=0, batch_first=True)
        self.head = nn.Linear(width, vocabulary)

    def forward(self, input_ids, position_ids):
        # Positions start again with each document, and a token may look only as far back as its position.
        back = torch.arange(args.length)[:, None] - torch.arange(args.length)
        hidden = (back < 0) | (back > position_ids[:, :, None])
        return self.head(self.layer(self.tokens(input_ids) + self.positions(position_ids), hidden))


torch.manual_seed(0)
model = Model(args.vocabulary)
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
for epoch in range(args.epochs):
    total = 0.0
    for batch in loader:
        logits = model(batch["input_ids"], batch["position_ids"])
        # Labels are -100, which is ignored, on padding and where a document begins.
        loss = nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), batch["labels"][:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        total += loss.item()
    print(f"epoch {epoch}: loss {total / len(loader):.3f}")
