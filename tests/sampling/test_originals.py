"""Outputs recorded from MindSpore 2.10, Paddle 3.3, torch 2.13 and LiBai 0.2, leaving out those libraries' defects."""

import json
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from dataservice.sampling import batch_samplers, by_class, samplers, weighted
from dataservice.sampling.base import Sampler
from dataservice.sampling.splitting import part_sizes
from dataservice_client.errors import ConfigError

CASES = [json.loads(line) for line in Path(__file__).with_name("originals.jsonl").read_text().splitlines()]
TYPES = {name: kind for module in (samplers, batch_samplers, by_class, weighted) for name, kind in vars(module).items()}


def cases(*prefixes, where=lambda case: True):
    chosen = [case for case in CASES if case["id"].startswith(prefixes) and where(case)]
    assert chosen
    return pytest.mark.parametrize("case", chosen, ids=lambda case: case["id"])


class CustomSampler(Sampler):
    def __init__(self, indices, num_samples):
        super().__init__(num_samples)
        self.indices = indices

    def __iter__(self):
        return iter(self.indices)


def instance(spec):
    made = {**TYPES, "CustomSampler": CustomSampler}[spec["type"]](**spec["args"])
    if "child" in spec:
        made.add_child(instance(spec["child"]))
    return made


def as_spec(spec):
    child = {"child": as_spec(spec["child"])} if "child" in spec else {}
    return {"type": spec["type"], "args": {**spec["args"], **child}}


@cases("mindspore", where=lambda case: "indices" in case)
def test_a_chain_gives_mindspores_indices_and_answers(case, plan, order):
    made = instance(case["sampler"])
    assert order(plan(case["n"], made)) == case["indices"]
    answers = {name: getattr(made, name)() for name in ("get_num_samples", "is_shuffled", "is_sharded")}
    assert answers == {name: case[name] for name in answers}
    if "Custom" not in str(case):
        assert order(plan(case["n"], as_spec(case["sampler"]))) == case["indices"]
        assert order(plan(case["n"], json.loads(json.dumps(made.to_spec())))) == case["indices"]


@cases("mindspore", where=lambda case: "raises" in case)
def test_what_mindspore_refuses_fails_on_opening(case, plan):
    for form in (as_spec, instance):
        with pytest.raises(ConfigError):
            plan(case["n"], form(case["sampler"]), labels=np.arange(case["n"]) % 2)


def draws_more_than_the_dataset(spec, n):
    """Here the three libraries disagree with one another, and torch is followed."""
    return (
        spec["type"] == "RandomSampler" and not spec["args"]["replacement"] and (spec["args"]["num_samples"] or 0) > n
    )


def check_draws(case, made, order):
    epochs = [order(made, epoch) for epoch in range(60)]
    assert {len(epoch) for epoch in epochs} == {case["count"]}
    if "labels" not in case:  # MindSpore's PKSampler repeats samples even of a class that is large enough.
        assert any(len(set(epoch)) < len(epoch) for epoch in epochs) == case["repeats_seen"]
    if "support" in case:
        assert sorted(set().union(*epochs)) == case["support"]
    if "changes_between_epochs" in case:
        assert any(epoch != epochs[0] for epoch in epochs) == case["changes_between_epochs"]
    return epochs


@cases("mindspore", where=lambda case: "count" in case and not draws_more_than_the_dataset(case["sampler"], case["n"]))
def test_random_draws_have_mindspores_invariants(case, plan, order):
    epochs = check_draws(case, plan(case["n"], as_spec(case["sampler"]), labels=case.get("labels")), order)
    for epoch in epochs if "labels" in case else ():
        labels = [case["labels"][index] for index in epoch]
        if "label_sequence" in case:
            assert labels == case["label_sequence"]
        else:
            assert sorted(Counter(labels).values()) == case["sorted_class_counts"]


@cases("torch-random", "paddle-random", where=lambda case: "count" in case)
def test_random_draws_have_torchs_and_paddles_invariants(case, plan, order):
    check_draws(case, plan(case["n"], {"type": case["type"], "args": case["args"]}), order)


@cases("torch-random", "paddle-random", where=lambda case: "raises" in case and "Weighted" in case["type"])
def test_more_draws_than_weighted_samples_are_refused(case, plan):
    with pytest.raises(ConfigError, match="without replacement"):
        plan(case["n"], {"type": case["type"], "args": case["args"]})


@cases("torch-batch", "paddle-batch")
def test_batches_are_cut_as_in_torch_and_paddle(case, plan, order):
    args = {"batch_size": case["batch_size"], "drop_last": case["drop_last"]}
    assert order(plan(case["n"], batch_sampler={"type": "BatchSampler", "args": args})) == case["batches"]
    alone = TYPES["BatchSampler"](range(case["n"]), **args)
    assert (list(alone), len(alone)) == (case["batches"], case["len"])


@cases("torch-distributed")
def test_strided_shards_are_torchs(case, plan, order):
    n, world_size = case["n"], case["world_size"]
    for rank, expected in enumerate(case["ranks"]):
        if "batch_size" in case:
            inner = TYPES["DistributedSampler"](range(n), world_size, rank, False)
            alone = TYPES["BatchSampler"](inner, case["batch_size"], case["drop_last"])
        else:
            alone = TYPES["DistributedSampler"](range(n), world_size, rank, False, 0, case["drop_last"])
        assert (list(alone), len(alone)) == (expected, case["len"][rank])
        made = plan(n, alone.to_spec(), rank=rank, world_size=world_size)
        assert (order(made), made.dealing.world_size) == (expected, 1)


@cases("paddle-distributed_batch")
def test_global_batches_are_dealt_as_in_paddle(case, plan, batches):
    n, size, world_size, drop_last = case["n"], case["batch_size"], case["world_size"], case["drop_last"]
    for rank, expected in enumerate(case["ranks"]):
        # Paddle pads before it drops, so it may keep a last batch that filler made full.
        expected = expected[: n // (size * world_size)] if drop_last else expected
        alone = TYPES["DistributedBatchSampler"](n, size, world_size, rank, drop_last=drop_last)
        assert (list(alone), len(alone)) == (expected, len(expected))
        spec = {"type": "DistributedBatchSampler", "args": {"batch_size": size, "drop_last": drop_last}}
        assert batches(plan(n, batch_sampler=spec, rank=rank, world_size=world_size)) == expected


@cases("torch-errors", "paddle-errors", where=lambda case: "raises" in case and case["args"].get("dataset") != 0)
def test_what_torch_and_paddle_refuse_is_refused(case):
    args = dict(case["args"])
    if "n" in args:
        args["dataset"] = args.pop("n")
    with pytest.raises(ConfigError):
        list(TYPES[case["type"]](**args))


@cases("libai-cyclic", where=lambda case: case["world_size"] == 1 and case["n"] % case["micro_batch_size"] == 0)
def test_cycling_is_libais_where_libai_leaves_no_sample_out(case, plan, batches):
    args = {name: case[name] for name in ("micro_batch_size", "consumed_samples")}
    assert batches(plan(case["n"], {"type": "CyclicSampler", "args": args}), steps=case["take"]) == case["ranks"][0]


@cases("libai-single_round")
def test_a_single_round_takes_as_many_steps_as_libais(case):
    for rank in range(case["world_size"]):
        alone = TYPES["SingleRoundSampler"](
            case["n"], case["micro_batch_size"], False, rank, case["world_size"], drop_last=case["drop_last"]
        )
        assert len(list(alone)) == len(alone) == case["len"]
        assert case["world_size"] > 1 or list(alone) == case["ranks"][0]


@cases("libai-split", where=lambda case: "bounds" in case and case["splits"])
def test_parts_have_libais_sizes(case):
    assert part_sizes(case["n"], [*case["splits"], 0, 0][:3]) == np.diff(case["bounds"]).tolist()
