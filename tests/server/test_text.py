import json

import numpy as np
import pytest

from dataservice_client.errors import ConfigError, SampleError, StateMismatch
from tests.servers import Server
from tests.texts import EOS, problems, write_tokenizer

COUNT = 240


@pytest.fixture(scope="module")
def texts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("texts")
    write_tokenizer(folder / "tokenizer")
    lines = [json.dumps(problem) for problem in problems(COUNT)]
    (folder / "good.jsonl").write_text("\n".join(lines))
    (folder / "bad.jsonl").write_text("\n".join([*lines[:5], '{"question": "Why?", "answer": null}']))
    tokenize = {
        "type": "Tokenize",
        "args": {"tokenizer": "tokenizer", "prompt": "{question}\n", "completion": "{answer}"},
    }
    plain = {"dataset": "good", "transforms": [tokenize]}
    config = {
        "datasets": {name: {"type": "Jsonl", "args": {"path": f"{name}.jsonl"}} for name in ("good", "bad")},
        "loaders": {
            "plain": plain,
            "packed": {**plain, "shuffle": True, "pack": {"length": 256}},
            "bucketed": {
                **plain,
                "sampler": {"type": "LengthBucketSampler", "args": {"group_size": 12}},
                "collate_fn": "PadCollate",
            },
            "bad": {**plain, "dataset": "bad"},
        },
    }
    with Server(folder, config) as server:
        yield server


def steps(server, name, world_size, state=None):
    """Return, for each step of 12 rows, every rank's batch and the state after it."""
    ranks = []
    for rank in range(world_size):
        with server.client(name, batch_size=12 // world_size, rank=rank, world_size=world_size) as loader:
            if state:
                loader.load_state_dict(json.loads(state))
            ranks.append([(batch, json.dumps(loader.state_dict())) for batch in loader])
    return [([batch for batch, _ in step], step[0][1]) for step in zip(*ranks, strict=True)]


def documents(run):
    """Return the ids and labels of each document, in the order of delivery and without padding."""
    found = []
    for batches, _ in run:
        for batch in batches:
            for ids, labels in zip(batch["input_ids"], batch["labels"], strict=True):
                cuts = np.flatnonzero(ids == EOS) + 1
                *parts, padding = np.split(np.stack([ids, labels]), cuts, axis=1)
                assert (padding[1] == -100).all()
                found += [part.tolist() for part in parts]
    return found


@pytest.mark.parametrize("name", ["packed", "bucketed"])
def test_an_epoch_holds_every_document_once(texts, name):
    with texts.client("plain") as loader:
        singly = documents([([batch], None) for batch in loader])
    assert len(singly) == COUNT
    assert sorted(documents(steps(texts, name, 2))) == sorted(singly)


@pytest.mark.parametrize("name", ["packed", "bucketed"])
def test_a_run_resumes_exactly_on_another_world_size(texts, name):
    run = steps(texts, name, 2)
    for done in (1, 2, len(run) - 2):
        assert documents(steps(texts, name, 3, run[done - 1][1])) == documents(run[done:])


def test_bucketing_gives_all_ranks_similar_lengths(texts):
    for batches, _ in steps(texts, "bucketed", 4):
        lengths = np.concatenate([batch["attention_mask"].sum(axis=1) for batch in batches])
        assert np.ptp(lengths) <= 12


def test_a_packed_state_is_refused_for_other_rows(texts):
    state = steps(texts, "packed", 1)[0][1]
    with pytest.raises(StateMismatch), texts.client("packed", pack={"length": 200}) as other:
        other.load_state_dict(json.loads(state))
        list(other)


@pytest.mark.parametrize(
    ("name", "error", "cause"), [("plain", ConfigError, "pack.overlong"), ("bad", SampleError, r"bad\.jsonl.*null")]
)
def test_the_trainer_hears_why_packing_failed(texts, name, error, cause):
    with pytest.raises(error, match=cause), texts.client(name, pack={"length": 30}) as loader:
        list(loader)
