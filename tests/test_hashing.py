"""Stored checkpoints depend on these values. If one must change, old states must be refused."""

import numpy as np
import pytest

from dataservice import hashing
from dataservice.config.context import Bound
from dataservice.config.specs import Component, LoaderOptions
from dataservice.sampling.mixing import MixSampler
from dataservice.sampling.schedule import Data, schedule
from dataservice.sources.base import Source


def pinned(context, length, kind, args):
    """Return the first and last indices of epoch 3 under seed 7, and the start of the order's identity."""
    data = Data(length, lambda column: np.arange(length) % 3, lambda field: np.arange(length) * 7 % 11)
    data.sampler = MixSampler(**args) if kind == "Mix" else None
    sampler = None if kind in ("Mix", "shuffle") else Bound(Component(type=kind, args=args), context)
    made = schedule(LoaderOptions(seed=7, shuffle=sampler is None), sampler, None, data, 0, 1)
    end = made.length or 1000 * length
    return made.indices(3, np.array([0, 1, 2, end - 2, end - 1])).tolist(), made.identity[:8]


def split(context, stratify):
    args = {"dataset": {"type": "Demo", "args": {"length": 60}}, "ratios": [9, 1], "part": 1, "stratify": stratify}
    return Source.build(Bound(Component(type="Split", args=args), context)).rows(np.arange(6)).tolist()


def test_derive_is_splitmix64():
    published = [6457827717110365317, 3203168211198807973, 9817491932198370423]
    draws = hashing.Draws(1234567)
    assert hashing.derive(1234567, np.arange(3)).tolist() == [draws.key() for _ in range(3)] == published


def test_digests_and_keys_are_pinned():
    parts = "name", -1, 2.5, None, {"b": [True], "a": b"x"}, np.arange(3, dtype=np.int64), np.int32(4)
    assert hashing.digest(*parts) == "2cbf5adffd6662a152dad7d586ac967c"
    assert hashing.key("order", 7, 1) == 6262897565918570935


def test_draws_are_pinned_and_equal_one_at_a_time_and_in_rows():
    draws = hashing.Draws(7)
    row = [draws.uniform(), draws.uniform()]
    assert row == hashing.uniform(np.array([7], np.uint64), 2)[0].tolist() == [0.3898297483912715, 0.01678829452815611]
    assert draws.integer(1000) == 900


ORDERS = [
    (10, "shuffle", {}, [4, 2, 7, 0, 8], "06b0b130"),
    (4096, "shuffle", {}, [4006, 3327, 1675, 1394, 2584], "90f24a6d"),
    (4097, "shuffle", {}, [2349, 1018, 3282, 1472, 2590], "5498006f"),
    (1000000000, "shuffle", {}, [847736029, 522163977, 984592643, 416456831, 747101383], "8b2cc87f"),
    (
        10000000000000,
        "shuffle",
        {},
        [20270888534, 4641655860032, 4061989646833, 9310311683704, 2132619216296],
        "e5d81a7a",
    ),
    (20, "SequentialSampler", {"start_index": 2}, [2, 3, 4, 18, 19], "e1bed8a8"),
    (20, "RandomSampler", {"num_samples": 50}, [4, 2, 7, 0, 19], "f8275d0c"),
    (20, "RandomSampler", {"replacement": True}, [12, 7, 13, 5, 7], "7774d7e4"),
    (20, "SubsetSampler", {"indices": [9, 1, 5]}, [9, 1, 5, 1, 5], "6e0f736d"),
    (20, "SubsetRandomSampler", {"indices": [9, 1, 5, 7, 3]}, [3, 5, 7, 1, 9], "7241ce6c"),
    (20, "DistributedSampler", {"num_shards": 3, "shard_id": 2}, [7, 11, 12, 18, 4], "1a656110"),
    (20, "WeightedRandomSampler", {"weights": [1, 2, 3, 4]}, [2, 2, 0, 3, 2], "2df91a6e"),
    (20, "WeightedRandomSampler", {"weights": [1, 2, 3, 4], "replacement": False}, [2, 3, 1, 1, 0], "dc119c9b"),
    (20, "PKSampler", {"num_val": 4, "shuffle": True}, [17, 11, 8, 0, 6], "f01fbe76"),
    (20, "ClassBalancedSampler", {}, [17, 4, 15, 14, 1], "edf0610d"),
    (20, "LengthBucketSampler", {"group_size": 2, "window_size": 8}, [7, 2, 3, 18, 8], "b3bf207d"),
    (20, "BatchSampler", {"shuffle": True}, [4, 2, 7, 17, 8], "f1d8cb0d"),
    (20, "DistributedBatchSampler", {"shuffle": True}, [4, 2, 7, 17, 8], "6ebe91c7"),
    (20, "SingleRoundSampler", {"shuffle": True}, [4, 2, 7, 17, 8], "c9930f71"),
    (20, "CyclicSampler", {"shuffle": True}, [4, 2, 7, 13, 11], "1ba0b1fb"),
    (20, "CyclicSampler", {"child": "RandomSampler"}, [12, 0, 18, 7, 9], "369186e0"),
    (20, "RandomSampler", {"child": "RandomSampler"}, [10, 5, 18, 9, 0], "9371d73f"),
    (20, "Mix", {"sizes": [5, 15], "weights": [2, 1], "num_samples": 20}, [2, 15, 4, 3, 16], "60151c38"),
]


@pytest.mark.parametrize(("length", "kind", "args", "indices", "identity"), ORDERS)
def test_each_built_in_order_is_pinned(length, kind, args, indices, identity, context):
    assert pinned(context, length, kind, args) == (indices, identity)


def test_splits_are_pinned(context):
    assert split(context, False) == [48, 19, 12, 30, 0, 3]
    assert split(context, True) == [0, 14, 35, 37, 39, 42]
