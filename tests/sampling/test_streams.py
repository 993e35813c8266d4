"""Samplers and composed datasets through a real server."""

import itertools
import json

import pytest

from dataservice import CyclicSampler, DistributedSampler, PKSampler, RandomSampler, SubsetSampler
from dataservice import WeightedRandomSampler as Weighted
from dataservice_client.errors import ConfigError, StateMismatch
from tests.servers import Server

CODE = """
import random

class Words:
    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return {"tokens": "x" * (index * 7 % 23)}

class Shuffled:
    def __init__(self, data_source):
        self.count = len(data_source)

    def __iter__(self):
        return iter(random.sample(range(self.count), self.count))

class Fours(Shuffled):
    def __iter__(self):
        rows = super().__iter__()
        return zip(rows, rows, rows, rows)

class TooFar:
    def __iter__(self):
        return iter([0, 48])
"""
PARTS = [
    {"type": "Split", "args": {"dataset": "small", "ratios": [3, 1], "part": part, "stratify": True}} for part in (0, 1)
]
CONFIG = {
    "datasets": {
        "small": {"type": "Demo", "args": {"length": 48, "size": 8}},
        "words": {"type": "mine.Words", "args": {"count": 48}},
        "mixed": {"type": "Mix", "args": {"datasets": PARTS, "weights": [1, 2]}},
    },
    "components": {name: {"type": f"mine.{name}"} for name in ("Shuffled", "Fours", "TooFar")},
}


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    """Read up to `steps` steps on every rank. Returns the indices in global order, and rank 0's state."""
    folder = tmp_path_factory.mktemp("samplers")
    (folder / "mine.py").write_text(CODE)
    with Server(folder, CONFIG) as server:

        def read(name, world_size=1, steps=None, state=None, **options):
            ranks = []
            for rank in reversed(range(world_size)):
                with server.client(name, rank=rank, world_size=world_size, **options) as loader:
                    if state:
                        loader.load_state_dict(state)
                    ranks.insert(0, [list(loader.info.indices) for _ in itertools.islice(loader, steps)])
                    saved = json.loads(json.dumps(loader.state_dict()))
            return [index for step in zip(*ranks, strict=True) for batch in step for index in batch], saved

        yield read


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("small", {"sampler": Weighted(range(48))}),
        ("small", {"sampler": PKSampler(6, shuffle=True, num_samples=48)}),
        ("small", {"sampler": RandomSampler(num_samples=48, child=SubsetSampler(range(0, 48, 5)))}),
        ("small", {"sampler": CyclicSampler(shuffle=True, consumed_samples=31)}),
        ("small", {"sampler": "Shuffled"}),
        ("words", {"sampler": {"type": "LengthBucketSampler", "args": {"group_size": 12}}}),
        ("mixed", {"shuffle": True}),
    ],
    ids=["weighted", "pk", "chain", "cyclic", "own", "bucketing", "mix"],
)
def test_three_ranks_go_on_where_two_stopped(name, options, read):
    whole, _ = read(name, steps=4, batch_size=12, **options)
    before, state = read(name, 2, 3, batch_size=4, **options)
    after, _ = read(name, 3, 4, state, batch_size=2, **options)
    assert before + after == whole
    assert len(whole) == 48


@pytest.mark.parametrize(
    "sampler", ["Fours", {"type": "BatchSampler", "args": {"batch_size": 4, "sampler": "Shuffled"}}]
)
def test_batches_are_dealt_whole_and_resume(sampler, read):
    whole, _ = read("small", batch_sampler=sampler)
    before, state = read("small", 2, 3, batch_sampler=sampler)
    assert before + read("small", 3, state=state, batch_sampler=sampler)[0] == whole
    assert sorted(whole) == list(range(48))


def test_a_sampler_that_shards_resumes_only_on_its_world_size(read):
    options = {"sampler": DistributedSampler(), "batch_size": 4}
    before, state = read("small", 2, 2, **options)
    assert sorted(before + read("small", 2, state=state, **options)[0]) == list(range(48))
    with pytest.raises(StateMismatch):
        read("small", 4, state=state, **options)


def test_a_state_from_another_sampler_is_refused(read):
    _, state = read("small", steps=1, sampler=Weighted([1, 2]))
    with pytest.raises(StateMismatch):
        read("small", state=state, sampler=Weighted([2, 1]))


@pytest.mark.parametrize(
    ("name", "sampler", "cause"),
    [("small", "TooFar", "index 48"), ("mixed", "RandomSampler", "own order"), ("words", PKSampler(2), "no column")],
)
def test_the_client_is_told_what_is_wrong_with_a_sampler(name, sampler, cause, read):
    with pytest.raises(ConfigError, match=cause):
        read(name, sampler=sampler)
