import asyncio
import collections
import copy
import inspect
import json
import multiprocessing
import os
import pickle
import random
import threading

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils import data

import dataservice
from dataservice import DataLoader
from dataservice_client import CollateError, ConfigError, DataLoaderClient, DataServiceError, SampleError, Timeout

WORKERS = pytest.mark.parametrize("workers", [0, 2])
Pair = collections.namedtuple("Pair", "left right")


class Numbers(data.Dataset):
    def __init__(self, length=10):
        self.length, self.scale = length, 1

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return index * self.scale


class Noisy(Numbers):
    def __getitem__(self, index):
        return torch.rand(3), np.random.rand(), random.random(), index


class Failing(Numbers):
    def __getitem__(self, index):
        if index == 7:
            raise KeyError("seven")
        return index


class Encoding(collections.UserDict):
    def to(self, device):
        return Encoding({name: value.to(device) for name, value in self.items()})


def flat(loader):
    return [value for batch in loader for value in batch.tolist()]


def test_it_takes_torchs_arguments_in_torchs_order():
    theirs, ours = (inspect.signature(kind).parameters for kind in (data.DataLoader, DataLoader))
    positional = [name for name, each in theirs.items() if each.kind is each.POSITIONAL_OR_KEYWORD]
    assert list(ours)[: len(positional)] == positional
    assert theirs.keys() <= ours.keys()
    arguments = (Numbers(), 4, False, None, None, 1, None, True, True, 0, None, "fork", torch.Generator())
    loader = DataLoader(*arguments, prefetch_factor=4, persistent_workers=True, in_order=False)
    assert isinstance(loader, DataLoaderClient)
    assert (loader.dataset, loader.batch_size, loader.drop_last, loader.num_workers) == (arguments[0], 4, True, 1)
    assert flat(loader) == list(range(8))


@WORKERS
@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 4},
        {"batch_size": 4, "drop_last": True},
        {"batch_size": None},
        {"batch_size": 2, "sampler": [5, 3, 3]},
        {"batch_sampler": [[1, 2, 3], [9]]},
        {"batch_sampler": data.BatchSampler(range(9), 4, False)},
        {"batch_size": 3, "collate_fn": lambda samples: torch.stack([x for x, _ in samples]).sum(0)},
    ],
)
def test_batches_equal_torchs(workers, options):
    dataset = data.TensorDataset(torch.arange(30.0).view(10, 3), torch.arange(10))
    ours, theirs = DataLoader(dataset, num_workers=workers, **options), data.DataLoader(dataset, **options)
    assert len(ours) == len(theirs)
    torch.testing.assert_close(list(ours), list(theirs), rtol=0, atol=0)


def test_the_bytes_do_not_depend_on_the_workers_or_how_they_start():
    def run(**options):
        with DataLoader(Noisy(), 4, shuffle=True, **options) as loader:
            return [list(loader), list(loader)]

    first, second = expected = run()
    assert first[0][3].tolist() != second[0][3].tolist()
    torch.testing.assert_close(run(num_workers=3), expected, rtol=0, atol=0)
    torch.testing.assert_close(run(num_workers=1, persistent_workers=True), expected, rtol=0, atol=0)


@WORKERS
def test_changes_to_the_dataset_between_epochs_are_seen(workers):
    dataset = Numbers(4)
    loader = DataLoader(dataset, 2, num_workers=workers)
    assert (len(loader), flat(loader)) == (2, [0, 1, 2, 3])
    dataset.scale = 10
    assert flat(loader) == [0, 10, 20, 30]
    dataset.length = 5
    assert (len(loader), len(loader.sampler)) == (3, 5)
    dataset.length = 2
    assert flat(loader) == [0, 10]


@pytest.mark.parametrize(("persistent", "processes"), [(None, 2), (True, 1)])
def test_workers_last_one_epoch_unless_they_are_persistent(persistent, processes):
    loader = DataLoader(Numbers(), 5, num_workers=1, collate_fn=lambda _: os.getpid(), persistent_workers=persistent)
    assert len({*loader, *loader}) == processes


def test_workers_persist_if_there_is_no_object_to_watch():
    assert DataLoader({"type": "Demo"}, num_workers=1).persistent_workers


@WORKERS
@pytest.mark.parametrize("wrapped", [False, True])
def test_set_epoch_on_the_scripts_own_sampler_selects_that_epoch(workers, wrapped):
    sampler = data.DistributedSampler(Numbers(20), num_replicas=2, rank=1)
    order = {"batch_sampler": data.BatchSampler(sampler, 5, False)} if wrapped else {"sampler": sampler}
    loader = DataLoader(Numbers(20), num_workers=workers, rank=1, world_size=2, **order)
    next(iter(loader))
    for epoch in (0, 7, 7, 2):
        sampler.set_epoch(epoch)
        assert flat(loader) == list(sampler)
    assert wrapped or loader.sampler is sampler
    assert type(copy.deepcopy(sampler).epoch) is int


def test_a_samplers_epoch_from_before_the_loader_counts_and_a_loaded_offset_survives_it():
    def make():
        sampler = data.DistributedSampler(Numbers(), num_replicas=1, rank=0)
        sampler.set_epoch(3)
        return DataLoader(Numbers(), 2, sampler=sampler)

    first, resumed = make(), make()
    head = next(iter(first)).tolist()
    resumed.load_state_dict(json.loads(json.dumps(first.state_dict())))
    resumed.sampler.set_epoch(3)
    assert head + flat(resumed) == list(first.sampler)
    flat(resumed)
    assert resumed.info.epoch == 4


def test_an_iterable_dataset_that_may_shard_itself_is_never_sharded_again_in_silence():
    class Holding(data.IterableDataset):
        rank, world_size = 1, 2

        def __iter__(self):
            return iter(range(self.rank, 8, self.world_size))

    class Asking(data.IterableDataset):
        def __iter__(self):
            return iter(range(torch.distributed.get_rank(), 8, 2))

    for dataset in (Holding(), Asking()):
        with pytest.raises(ConfigError, match="distributed=False"):
            list(DataLoader(dataset, rank=1, world_size=2))
    assert flat(DataLoader(Holding(), rank=1, world_size=2, distributed=False)) == [1, 3, 5, 7]
    assert flat(DataLoader(Holding(), rank=1, world_size=2, distributed=True)) == [3, 7]


@WORKERS
def test_set_epoch_on_an_iterable_dataset_selects_that_epoch(workers):
    class Stream(data.IterableDataset):
        epoch = 0

        def set_epoch(self, epoch):
            self.epoch = epoch

        def __iter__(self):
            yield self.epoch

    loader = DataLoader(Stream(), num_workers=workers)
    assert flat(loader) + flat(loader) + flat(loader) == [0, 1, 2]
    loader.dataset.set_epoch(9)
    assert flat(loader) + flat(loader) == [9, 10]


@WORKERS
def test_a_collate_functions_own_types_come_back(workers):
    def collate(samples):
        return Encoding(ids=torch.tensor(samples)), Pair(np.array(samples), torch.ones(1)), [Image.new("L", (2, 2))]

    encoding, pair, (image,) = next(iter(DataLoader(Numbers(), 2, num_workers=workers, collate_fn=collate)))
    assert (type(encoding), type(pair), type(image)) == (Encoding, Pair, Image.Image)
    assert (type(pair.left), type(pair.right), encoding["ids"].tolist()) == (np.ndarray, torch.Tensor, [0, 1])

    encoding, pair, _ = next(iter(DataLoader(Numbers(), 2, num_workers=workers, collate_fn=collate, device="meta")))
    assert {tensor.device.type for tensor in (encoding["ids"], *pair)} == {"meta"}


def test_a_collate_functions_arrays_stay_numpy_unless_a_framework_is_named():
    assert type(next(iter(DataLoader(Numbers(), 2, collate_fn=np.array)))) is np.ndarray
    assert type(next(iter(DataLoader(Numbers(), 2, collate_fn=np.array, framework="torch")))) is torch.Tensor


def test_functions_may_be_replaced_but_the_dataset_may_not():
    loader = DataLoader(Numbers(4), 2, num_workers=1, persistent_workers=True)
    assert flat(loader) == [0, 1, 2, 3]
    loader.collate_fn = sum
    assert list(loader) == [1, 5]
    with pytest.raises(ValueError, match="make a new loader"):
        loader.batch_size = 4


def test_worker_init_fn_reaches_its_workers_dataset_only():
    def initialise(_):
        data.get_worker_info().dataset.scale = -1

    dataset = Numbers(3)
    assert flat(DataLoader(dataset, num_workers=2, worker_init_fn=initialise)) == [0, -1, -2]
    assert flat(DataLoader(dataset, worker_init_fn=initialise)) == [0, 1, 2]


def test_a_generator_gives_the_seed():
    by_generator = flat(DataLoader(Numbers(30), shuffle=True, generator=torch.Generator().manual_seed(5)))
    assert by_generator == flat(DataLoader(Numbers(30), shuffle=True, seed=5))
    assert by_generator != flat(DataLoader(Numbers(30), shuffle=True))


@WORKERS
@pytest.mark.parametrize(
    "make",
    [
        lambda workers: DataLoader(Noisy(), 4, sampler=data.RandomSampler(range(10)), num_workers=workers),
        lambda workers: DataLoader({"type": "Demo"}, 4, sampler=[1, 2], collate_fn=len, num_workers=workers),
        lambda workers: DataLoader({"type": "Demo"}, 2, sampler=[1, 2], transforms=[dict], num_workers=workers),
    ],
)
def test_the_trainers_generators_are_left_alone(workers, make):
    def draws(between):
        random.seed(1), np.random.seed(1), torch.manual_seed(1)
        random.gauss(0, 1), np.random.randn()  # Each keeps a second normal value for the next call.
        between()
        return random.gauss(0, 1), random.random(), np.random.randn(), np.random.rand(), torch.rand(1).item()

    def use():
        loader = make(workers)
        len(loader), len(loader.sampler), list(loader), loader.state_dict()

    assert draws(use) == draws(lambda: None)


def test_without_workers_the_users_code_runs_on_the_callers_thread_and_is_the_cause_of_errors():
    assert set(DataLoader(Numbers(), collate_fn=lambda _: threading.get_ident())) == {threading.get_ident()}
    with pytest.raises(SampleError, match="sample 7 of 'Failing'") as caught:
        list(DataLoader(Failing(), 2))
    assert isinstance(caught.value.__cause__, KeyError)
    with pytest.raises(CollateError) as caught:
        list(DataLoader(Numbers(), collate_fn=lambda _: 1 / 0))
    assert isinstance(caught.value.__cause__, ZeroDivisionError)


@WORKERS
def test_a_swallowed_error_is_not_followed_by_a_clean_end(workers):
    batches = iter(DataLoader(Failing(), 5, num_workers=workers))
    next(batches)
    with pytest.raises(SampleError, match="KeyError: 'seven'"):
        next(batches)
    with pytest.raises(DataServiceError, match="closed"):
        next(batches)


@WORKERS
def test_bad_samples_may_be_skipped(workers):
    assert flat(DataLoader(Failing(), 5, num_workers=workers, on_error="skip")) == [0, 1, 2, 3, 4, 5, 6, 8, 9]


def test_a_hung_sample_meets_the_timeout_or_the_deadline():
    class Hanging(Numbers):
        def __getitem__(self, index):
            threading.Event().wait(60)

    with pytest.raises(Timeout), DataLoader(Hanging(1), num_workers=1, timeout=0.3) as loader:
        list(loader)
    with pytest.raises(SampleError, match="deadline"):
        list(DataLoader(Hanging(1), num_workers=1, deadline=0.1))


@pytest.mark.parametrize("size", [0, 1, 21, 24, 25])
@pytest.mark.parametrize("tail", ["pad", "uneven"])
def test_the_samplers_length_is_this_ranks_number_of_samples(size, tail):
    for rank in range(3):
        loader = DataLoader(Numbers(size), 4, rank=rank, world_size=3, tail=tail)
        assert len(loader.sampler) == len(flat(loader))


@WORKERS
def test_a_pickled_loader_carries_on_from_its_position(workers):
    sampler = data.DistributedSampler(Numbers(), num_replicas=1, rank=0)
    dataset = {"type": "Concat", "args": {"datasets": [Numbers(6), Numbers(4)]}}
    loader = DataLoader(dataset, 2, sampler=sampler, num_workers=workers)
    sampler.set_epoch(4)
    flat(loader)
    clone = pickle.loads(pickle.dumps(loader))
    expected = flat(loader)
    del loader
    assert (flat(clone), clone.info.epoch) == (expected, 5)


@WORKERS
def test_it_iterates_asynchronously(workers):
    async def read():
        return [batch.item() async for batch in DataLoader(Numbers(3), num_workers=workers)]

    assert asyncio.run(read()) == [0, 1, 2]


def test_a_dataset_may_use_a_multiprocessing_manager():
    with multiprocessing.Manager() as manager:
        shared = manager.list(range(300))
        assert flat(DataLoader(shared, 10, num_workers=3)) == list(range(300))


def test_specs_may_hold_paths_arrays_and_objects(tmp_path):
    Image.new("RGB", (9, 7), "red").save(tmp_path / "red.png")
    folder = {"type": "ImageFolder", "args": {"root": "."}}
    sampler = {"type": "SubsetSampler", "args": {"indices": np.zeros(2, int)}}
    for side in (4, 6):
        loader = DataLoader(
            folder, np.int64(2), sampler=sampler, transforms=dataservice.Resize([side, side]), base=tmp_path
        )
        assert next(iter(loader))["image"].shape == (2, side, side, 3)
    assert len(loader.dataset) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_worker": 2}, "did you mean 'num_workers'"),
        ({"num_workers": -1}, "num_workers"),
        ({"timeout": -1}, "timeout"),
        ({"batch_size": 0}, "batch_size"),
        ({"cache_size": "plenty"}, "cache_size"),
        ({"multiprocessing_context": "thread"}, "multiprocessing_context"),
        ({"generator": 3}, "give `seed`"),
        ({"places": ["gpu:0", "gpu:1"]}, "several devices"),
        ({"shuffle": True, "sampler": [1]}, "conflicts"),
        ({"num_workers": 1, "multiprocessing_context": "spawn", "collate_fn": lambda x: x}, "cannot spawn"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(ConfigError, match=message):
        list(DataLoader(Numbers(), **options))
