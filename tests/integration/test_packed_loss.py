"""Needs transformers."""

import numpy as np
import pytest
import torch
import transformers

from dataservice.config.specs import PackSpec
from dataservice.engine.packing import Packed
from dataservice.hashing import Draws
from tests.texts import Documents, problems, tokenize


def summed_loss(model, fields):
    batch = {name: torch.from_numpy(np.stack([sample[name] for sample in fields])) for name in fields[0]}
    with torch.no_grad():
        return model(**batch, use_cache=False).loss.item() * int((batch["labels"][:, 1:] != -100).sum())


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("prompt", ["", "{question}\n"])
def test_packed_loss_equals_unpacked_loss(context, attention, prompt):
    torch.manual_seed(0)
    # Large weights, so that a token that sees another document changes the loss clearly.
    config = transformers.LlamaConfig(
        vocab_size=300,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
        initializer_range=0.5,
    )
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention).eval()
    transform = tokenize(context, prompt=prompt, completion="{answer}")
    rows = list(Packed(Documents(problems(24)), [transform], "", PackSpec(length=256), context))
    unpacked = sum(summed_loss(model, [transform(sample, Draws(0))]) for sample in problems(24))
    assert len(rows) < 12
    assert summed_loss(model, rows) == pytest.approx(unpacked, rel=1e-5)
    without_boundaries = [{"input_ids": row["input_ids"], "labels": row["labels"]} for row in rows]
    assert summed_loss(model, without_boundaries) != pytest.approx(unpacked, rel=1e-3)
