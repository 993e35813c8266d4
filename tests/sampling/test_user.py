import itertools
import random
import threading
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils import data as torch_data

from dataservice.config import live
from dataservice.config.context import Bound
from dataservice.config.specs import Component
from dataservice.sampling.base import Sampler
from dataservice.sampling.batch_samplers import BatchSampler, CyclicSampler
from dataservice.sampling.samplers import RandomSampler, SequentialSampler, SubsetSampler
from dataservice.sampling.schedule import Data
from dataservice_client.errors import AccessDenied, ConfigError


class Yields:
    def __init__(self, make):
        self.make = make

    def __iter__(self):
        return iter(self.make())


class InPlace:
    def __init__(self):
        self.rows, self.lock = list(range(50)), threading.Lock()

    def __iter__(self):
        random.shuffle(self.rows)
        return iter(self.rows)


class OwnGenerator:
    def __init__(self, generator):
        self.generator = generator

    def __iter__(self):
        return (int(self.generator.random() * 50) for _ in range(50))


class Wraps:
    def __init__(self, sampler):
        self.sampler = sampler

    def __iter__(self):
        return iter(self.sampler)


class Evens(Sampler):
    def __iter__(self):
        return iter(range(0, self.dataset_size, 2))


RANDOM = {
    "random": lambda: Yields(lambda: (random.randrange(50) for _ in range(700))),
    "numpy": lambda: Yields(lambda: (np.random.randint(50) for _ in range(700))),
    "in place": InPlace,
    "own Random": lambda: OwnGenerator(random.Random()),
    "own Generator": lambda: OwnGenerator(np.random.default_rng()),
    "own RandomState": lambda: OwnGenerator(np.random.RandomState()),
    "torch": lambda: torch_data.RandomSampler(range(50)),
    "torch generator": lambda: torch_data.RandomSampler(range(50), generator=torch.Generator().manual_seed(3)),
    "ours in theirs": lambda: Wraps(RandomSampler()),
    "torch weighted": lambda: torch_data.WeightedRandomSampler([1.0] * 50, 50),
}


@pytest.mark.parametrize("make", RANDOM.values(), ids=RANDOM)
def test_a_random_sampler_gives_a_new_repeatable_order_each_epoch(make, plan, order):
    made, other = plan(50, make()), plan(50, make(), rank=1, world_size=2, batch_size=3)
    assert order(made, 0) == order(made, 0) == order(other, 0) != order(made, 1) == order(other, 1)
    assert order(made, 0) != order(plan(50, make(), seed=1), 0)
    assert (made.identity, made.spooled, made.shuffled, other.sharded) == (other.identity, True, True, False)


def test_other_users_of_the_global_generators_change_nothing(plan, order):
    made, disturbed = plan(50, RANDOM["random"]()), []
    for index in made.items(0):
        disturbed.append(index)
        random.seed()
    assert disturbed == order(made)


def test_a_torch_samplers_own_seed_and_weights_matter(plan, order):
    def weighted(seed, last):
        generator = torch.Generator().manual_seed(seed)
        return plan(50, torch_data.WeightedRandomSampler([1.0] * 49 + [last], 50, generator=generator))

    assert order(weighted(1, 1)) != order(weighted(2, 1))
    assert len({weighted(1, 1).identity, weighted(2, 1).identity, weighted(1, 2).identity}) == 3


def test_an_endless_sampler_is_read_lazily(plan, order):
    endless = Yields(lambda: itertools.cycle([2, 0]))
    assert (order(plan(3, endless), count=3), plan(3, endless).length) == ([2, 0, 2], None)
    assert order(plan(3, SequentialSampler(1, 3, child=endless))) == [0, 2, 0]
    assert order(plan(3, None, BatchSampler(endless, 3)), count=2) == [[2, 0, 2], [0, 2, 0]]


@pytest.mark.parametrize("listed", [[3, 1, 2], (3, 1, 2), np.array([3, 1, 2]), torch.tensor([3, 1, 2])])
def test_a_plain_list_is_a_sampler(listed, plan, order):
    made = plan(4, listed)
    assert (order(made), made.length) == ([3, 1, 2], 3)
    assert made.identity != plan(4, listed[:2]).identity


def test_lists_of_lists_are_batches_dealt_whole(plan, batches):
    assert batches(plan(5, None, [[4, 0], [2], [1, 3, 3], [0]], 0, 2)) == [[4, 0], [1, 3, 3]]


def test_a_batch_sampler_may_refill_one_list(plan, order):
    def refilled():
        batch = []
        for index in range(3):
            batch[:] = [index]
            yield batch

    assert order(plan(3, None, Yields(refilled))) == [[0], [1], [2]]


@pytest.mark.parametrize("batched", [False, True])
def test_torchs_distributed_sampler_keeps_its_own_shards_and_gets_the_epoch(batched, plan, batches):
    identities = set()
    for rank in range(3):
        inner = torch_data.DistributedSampler(range(20), 3, rank)
        outer = torch_data.BatchSampler(inner, 2, False)
        made = plan(20, None, outer, rank, 3) if batched else plan(20, inner, None, rank, 3, batch_size=2)
        dealt = batches(made, 5)
        assert inner.epoch == 0
        inner.set_epoch(5)
        assert (dealt, len(dealt), made.sharded) == (list(outer), 4, True)
        identities.add(made.identity)
    assert len(identities) == 1
    assert plan(20, torch_data.DistributedSampler(range(20), 2, 0), world_size=2).identity not in identities


def test_paddles_names_for_a_shard_are_recognised(plan):
    sampler = Yields(lambda: [[1]])
    sampler.nranks, sampler.local_rank = 2, 1
    assert plan(2, None, sampler, 1, 2).dealing.world_size == 1


class Strided:
    def __init__(self, data_source, rank, world_size):
        self.rows = range(len(data_source))[rank::world_size]

    def __iter__(self):
        return iter(self.rows)


def test_a_constructor_is_offered_the_dataset_and_its_place(plan, batches):
    name = live.hold(Strided)
    assert batches(plan(Data(6, dataset=list("abcdef")), name, None, 1, 2, batch_size=3)) == [[1, 3, 5]]
    assert batches(plan(6, None, {"type": "BatchSampler", "args": {"sampler": name}}, 1, 2)) == [[1], [3], [5]]
    live.release(name)


def test_the_dataset_is_not_copied_with_the_sampler(plan, order):
    class Uncopyable(list):
        def __deepcopy__(self, memo):
            raise AssertionError("copied")

    assert order(plan(2, torch_data.SequentialSampler(Uncopyable("ab")))) == [0, 1]


def test_a_subclass_with_only_iter_is_a_parent_or_a_child(plan, order):
    child = Evens()
    parent = RandomSampler(child=child)
    assert sorted(order(plan(9, parent))) == [0, 2, 4, 6, 8]
    child.add_child(SubsetSampler([8, 7, 6]))
    assert sorted(order(plan(9, parent))) == [6, 8]
    name = live.hold(Evens)
    assert order(plan(9, {"type": name, "args": {"child": {"type": "SubsetSampler", "args": [5, 3, 1]}}})) == [5, 1]
    live.release(name)


def test_a_subclass_of_a_built_in_sampler_may_wrap_its_iter(plan, order):
    class Backwards(SequentialSampler):
        def __iter__(self):
            return reversed(list(super().__iter__()))

    assert order(plan(6, Backwards(1, 3))) == [3, 2, 1]


@pytest.mark.parametrize("shuffle", [False, True])
def test_cycling_reads_a_users_sampler_anew_for_each_pass(shuffle, plan, order):
    cyclic = CyclicSampler(50, 25, shuffle, child=InPlace())
    rows = order(plan(50, cyclic), count=100)
    assert sorted(rows[:50]) == sorted(rows[50:]) == list(range(50))
    assert rows[:50] != rows[50:]
    assert list(itertools.islice(cyclic, 2)) == [rows[:25], rows[25:50]]


@pytest.mark.parametrize(
    ("option", "items", "cause"),
    [
        ("sampler", lambda: [0, 10], "Yields gave the index 10, which is outside 0 to 9"),
        ("sampler", lambda: [-1], "index -1"),
        ("sampler", lambda: [1.5], "1.5, not an integer"),
        ("sampler", lambda: [[1, 2]], "as `batch_sampler`"),
        ("sampler", lambda: (1 // index for index in (1, 0)), "(?s)ZeroDivisionError.*test_user.py"),
        ("batch_sampler", lambda: [[3, 12]], "index 12"),
        ("batch_sampler", lambda: [[]], "empty batch"),
        ("batch_sampler", lambda: [1], "give it as `sampler`"),
    ],
)
def test_a_bad_item_is_a_named_error(option, items, cause, plan, order):
    with pytest.raises(ConfigError, match=cause):
        order(plan(10, **{option: Yields(items)}))


@pytest.mark.parametrize(("made", "cause"), [(object(), "not a sampler"), ((i for i in range(3)), "only once")])
def test_what_cannot_be_read_each_epoch_is_refused(made, cause, plan):
    with pytest.raises(ConfigError, match=cause):
        plan(3, made)


def test_a_users_code_has_no_spec_and_a_request_may_not_name_it_as_a_child(context):
    with pytest.raises(ConfigError, match="register it"):
        RandomSampler(child=Evens()).to_spec()
    spec = Component(type="RandomSampler", args={"child": "torch.utils.data.SequentialSampler"})
    with pytest.raises(AccessDenied):
        Sampler.build(Bound(spec, replace(context, trusted=False)))
