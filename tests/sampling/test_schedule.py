import itertools

import numpy as np
import pytest

from dataservice.sampling.batch_samplers import BatchSampler, CyclicSampler, DistributedBatchSampler
from dataservice.sampling.samplers import DistributedSampler, RandomSampler, SequentialSampler, SubsetRandomSampler
from dataservice.sampling.weighted import WeightedRandomSampler
from dataservice_client.errors import ConfigError


def spec(type, **args):
    return {"type": type, "args": args}


def flat(batches):
    return [index for batch in batches for index in batch]


def interleaved(ranks):
    return flat(flat(zip(*ranks, strict=True)))


N = 48
FACTS = {"labels": np.arange(N) % 4, "lengths": np.arange(N) * 7 % 23}
GLOBAL = [
    spec("SequentialSampler", start_index=12),
    spec("RandomSampler", num_samples=120),
    spec("RandomSampler", replacement=True),
    spec("SubsetSampler", indices=list(range(47, 11, -1))),
    spec("SubsetRandomSampler", indices=list(range(0, N, 2))),
    spec("WeightedRandomSampler", weights=list(range(N))),
    spec("WeightedRandomSampler", weights=list(range(N)), replacement=False, num_samples=24),
    spec("PKSampler", num_val=6, shuffle=True),
    spec("ClassBalancedSampler", child=spec("SequentialSampler", start_index=12)),
    spec("LengthBucketSampler", group_size=12, window_size=24),
    spec("DistributedBatchSampler", shuffle=True),
    spec("SingleRoundSampler", shuffle=True),
    spec("CyclicSampler", shuffle=True),
]


@pytest.mark.parametrize("sampler", GLOBAL, ids=lambda sampler: sampler["type"])
def test_the_order_is_the_same_on_any_hardware_and_after_any_resume(sampler, plan, batches):
    alone = plan(N, sampler, batch_size=12, **FACTS)
    whole = flat(batches(alone, 1, steps=9))
    for size, world_size, offset in [(3, 4, 0), (2, 3, 12), (6, 2, 12)]:
        ranks = [plan(N, sampler, None, rank, world_size, batch_size=size, **FACTS) for rank in range(world_size)]
        steps = (108 - offset) // (size * world_size)
        assert interleaved([batches(made, 1, offset, steps) for made in ranks]) == whole[offset:]
        assert {made.identity for made in ranks} == {alone.identity}
    assert alone.shuffled == (flat(batches(alone, 2, steps=9)) != whole)


def test_every_other_order_has_another_identity(plan):
    made = [plan(N, sampler, seed=seed, **FACTS) for sampler in [None, *GLOBAL] for seed in (0, 1)]
    made += [plan(N, shuffle=True), plan(N, "BatchSampler", batch_size=2), plan(N, "BatchSampler", batch_size=3)]
    made += [plan(N, "DistributedSampler", world_size=world_size) for world_size in (1, 2, 3)]
    assert len({each.identity for each in made}) == len(made)


def test_an_object_and_its_spec_have_one_identity(plan):
    made = SubsetRandomSampler(np.arange(9), child=RandomSampler(range(N), seed=np.int64(4)))
    assert plan(N, made).identity == plan(N, made.to_spec()).identity


def test_seeds_and_epochs_are_hashed_not_added(plan, order):
    orders = {tuple(order(plan(30, shuffle=True, seed=seed), epoch)) for seed in range(5) for epoch in range(5)}
    assert len(orders) == 25


def test_a_samplers_own_seed_replaces_the_loaders(plan, order):
    assert order(plan(30, spec("RandomSampler", seed=5), seed=1)) == order(plan(30, shuffle=True, seed=5))


@pytest.mark.parametrize("length", [3, 100_000])
def test_filler_wraps_round_to_the_start(length, plan):
    made = plan(length, shuffle=True)
    assert np.array_equal(made.indices(0, np.arange(3) + 2 * length), made.indices(0, np.arange(3)))


@pytest.mark.parametrize("shuffle", [False, True])
def test_an_empty_dataset_has_an_empty_epoch(shuffle, plan, batches):
    assert batches(plan(0, shuffle=shuffle, world_size=4)) == []


def test_an_iterable_dataset_is_spooled(plan):
    made = plan(None, batch_size=4, rank=1, world_size=2)
    assert (made.spooled, made.length, made.endless, made.dealing.global_batch) == (True, None, False, 8)


def test_a_sampler_that_shards_is_not_dealt_again(plan, batches):
    ranks = [plan(12, "DistributedSampler", None, rank, 3, batch_size=2) for rank in range(3)]
    assert sorted(flat(flat(batches(made) for made in ranks))) == list(range(12))
    assert all(made.sharded and made.identity == ranks[0].identity for made in ranks)


def test_a_shard_can_be_shuffled_and_then_batched(plan, batches):
    chain = spec("SingleRoundSampler", shuffle=True, child=spec("DistributedSampler", shuffle=False))
    assert sorted(flat(batches(plan(12, chain, None, 1, 3, batch_size=2)))) == [1, 4, 7, 10]


def test_a_batch_samplers_batches_are_dealt_whole(plan, batches):
    ranks = [plan(11, None, spec("BatchSampler", batch_size=3), rank, 2) for rank in range(2)]
    assert [batches(made) for made in ranks] == [[[0, 1, 2], [6, 7, 8]], [[3, 4, 5], [9, 10]]]
    assert (ranks[0].length, batches(ranks[1], offset=2)) == (4, [[9, 10]])


def test_drop_last_drops_the_batches_that_do_not_divide(plan, batches):
    assert batches(plan(9, None, spec("BatchSampler", batch_size=3), 0, 2, drop_last=True)) == [[0, 1, 2]]


def test_cycling_leaves_no_sample_out_and_reshuffles_each_pass(plan, batches):
    made = plan(10, spec("CyclicSampler", micro_batch_size=4, shuffle=True))
    passes = np.reshape(batches(made, steps=10), (4, 10))
    assert (np.sort(passes) == np.arange(10)).all()
    assert len(np.unique(passes, axis=0)) == 4
    assert (made.endless, made.length) == (True, None)


def test_consumed_samples_counts_over_all_ranks(plan, batches):
    def cyclic(consumed):
        return plan(23, spec("CyclicSampler", shuffle=True, consumed_samples=consumed), None, 1, 2, batch_size=2)

    unbroken = batches(cyclic(0), steps=30)
    for step in range(30):
        assert batches(cyclic(4 * step), steps=30 - step) == unbroken[step:]
    assert cyclic(8).identity == cyclic(0).identity


@pytest.mark.parametrize("shuffle", [False, True])
def test_cycling_draws_a_random_child_anew_for_each_pass(shuffle, plan, order):
    made = plan(20, spec("CyclicSampler", shuffle=shuffle, child=spec("RandomSampler", num_samples=4)))
    assert set(order(made, count=400)) == set(range(20))


def test_a_single_round_follows_the_loaders_tail(plan, batches):
    ranks = [batches(plan(7, spec("SingleRoundSampler", micro_batch_size=2), None, rank, 3)) for rank in range(3)]
    assert interleaved(ranks) == list(range(7))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"sampler": "RandomSampler", "shuffle": True}, "shuffle=True conflicts"),
        ({"batch_sampler": [[4, 0], [2]], "shuffle": True}, "shuffle=True conflicts"),
        ({"batch_sampler": [[4, 0], [2]], "batch_size": 2}, "batch_size=2 conflicts"),
        ({"batch_sampler": [[4, 0], [2]], "drop_last": True}, "set it on the batch sampler"),
        ({"sampler": spec("CyclicSampler", micro_batch_size=4), "batch_size": 2}, "batch_size=2 conflicts"),
        ({"sampler": "RandomSampler", "batch_sampler": "BatchSampler"}, "not both"),
        ({"batch_sampler": "RandomSampler"}, "give it as `sampler`"),
        ({"sampler": "RandomSamplr"}, "did you mean 'RandomSampler'"),
        ({"sampler": spec("RandomSampler", num_sample=3)}, "did you mean 'num_samples'"),
        ({"sampler": spec("RandomSampler", data_source=11)}, "made for 11 samples"),
        ({"sampler": spec("RandomSampler", child="BatchSampler")}, "yields batches"),
        ({"sampler": spec("SubsetSampler", indices=[[1], [2, 3]])}, "flat list of integers"),
        ({"sampler": spec("SubsetSampler", indices=[1 << 70])}, "flat list of integers"),
        ({"sampler": spec("DistributedSampler", shard_id=0), "rank": 1, "world_size": 2}, "repeat one another"),
        ({"sampler": spec("DistributedSampler", num_shards=4), "world_size": 2}, "names no rank"),
        ({"sampler": spec("DistributedSampler", child="DistributedSampler"), "world_size": 2}, "each shard"),
        ({"data": None, "shuffle": True}, "iterable dataset"),
        ({"data": None, "sampler": "SequentialSampler"}, "iterable dataset"),
        ({"data": 0, "sampler": "CyclicSampler"}, "no samples"),
        ({"data": 0, "sampler": spec("RandomSampler", num_samples=2)}, "from none"),
        ({"rank": 2, "world_size": 2}, "rank 2"),
    ],
)
def test_a_conflict_or_bad_argument_fails_on_opening(options, cause, plan):
    with pytest.raises(ConfigError, match=cause):
        plan(**{"data": 10, **options})


def test_alone_a_sampler_takes_a_new_epoch_for_each_iter_and_agrees_with_a_loader(plan, order):
    alone, made = RandomSampler(range(20)), plan(20, shuffle=True)
    assert [list(alone), list(alone), len(alone)] == [order(made, 0), order(made, 1), 20]
    alone.set_epoch(0)
    assert list(alone) == order(made, 0)


def test_alone_samplers_take_their_originals_calls():
    class PaddleStyle:
        def __len__(self):
            return 5

        def __getitem__(self, index):
            raise AssertionError("no sample may be read")

    assert list(BatchSampler(PaddleStyle(), batch_size=3)) == [[0, 1, 2], [3, 4]]
    assert list(BatchSampler(SequentialSampler(PaddleStyle()), 2, True)) == [[0, 1], [2, 3]]
    assert list(DistributedBatchSampler(PaddleStyle(), 2, 2, 1)) == [[2, 3], [0]]
    assert list(itertools.islice(CyclicSampler(PaddleStyle(), 2, consumed_samples=2), 3)) == [[2, 3], [4, 0], [1, 2]]
    assert list(WeightedRandomSampler([0, 0, 1], 2)) == [2, 2]
    with pytest.raises(ConfigError, match="give it the dataset"):
        list(RandomSampler())
    with pytest.raises(TypeError, match="no length"):
        len(CyclicSampler(5, 2))


def test_a_chain_is_shuffled_or_sharded_if_any_link_is():
    chain = SequentialSampler(child=DistributedSampler(2, 0, False, child=RandomSampler()))
    assert (chain.is_shuffled(), chain.is_sharded()) == (True, True)


def test_a_sampler_has_one_child_and_no_cycle():
    child = RandomSampler()
    parent = SequentialSampler(child=child)
    with pytest.raises(ConfigError, match="already has a child"):
        parent.add_child(RandomSampler())
    with pytest.raises(ConfigError, match="its own child"):
        child.add_child(parent)
