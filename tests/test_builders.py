from collections import Counter
from itertools import islice

import numpy as np
import pytest

from dataservice import (
    LazyCall,
    SubsetSampler,
    build_image_test_loader,
    build_image_train_loader,
    build_train_valid_test_loader,
    instantiate,
)
from dataservice_client import DataLoaderClient
from dataservice_client.errors import ConfigError


class Numbers:
    def __init__(self, start, stop):
        self.numbers = range(start, stop)

    def __len__(self):
        return len(self.numbers)

    def __getitem__(self, index):
        return self.numbers[index]


class Backwards:
    """A batch sampler with LiBai's arguments."""

    def __init__(self, dataset, micro_batch_size, consumed_samples, data_parallel_rank, data_parallel_size, seed):
        self.rows = list(range(len(dataset)))[::-1][consumed_samples:][data_parallel_rank::data_parallel_size]
        self.size = micro_batch_size

    def __iter__(self):
        return (self.rows[at : at + self.size] for at in range(0, len(self.rows), self.size))


class LastOnly(Numbers):
    def __init__(self, datasets):
        self.numbers = datasets[-1].numbers


def batches(loader, count=None):
    with loader:
        return [np.asarray(batch).tolist() for batch in islice(loader, count)]


def rows(loader, count=None):
    return [row for batch in batches(loader, count) for row in batch]


def test_the_training_loader_cycles_through_the_joined_datasets_in_a_new_order_each_time():
    seen = rows(build_image_train_loader([Numbers(0, 6), Numbers(6, 10)], 4), 5)
    assert sorted(seen[:10]) == sorted(seen[10:]) == list(range(10))
    assert seen[:10] != seen[10:]


def test_consumed_samples_continue_the_stream_on_each_rank():
    def stream(**options):
        return batches(build_image_train_loader(Numbers(0, 10), train_batch_size=2, rank=1, world_size=2, **options), 6)

    assert stream(consumed_samples=8)[:4] == stream()[2:]


def test_the_training_loader_can_have_epochs():
    seen = rows(build_image_train_loader(list(range(10)), 4, endless=False))
    assert sorted(seen) == list(range(10)) != seen


def test_weights_mix_the_datasets():
    loader = build_image_train_loader([Numbers(0, 5), list(range(100, 195))], 4, weights=np.array([3, 1]))
    assert Counter(row < 100 for row in rows(loader)) == {True: 75, False: 25}


def test_a_sampler_a_collate_function_and_a_mixer_are_used():
    assert batches(build_image_train_loader(Numbers(5, 9), 2, sampler=SubsetSampler([3, 0]), collate_fn=sum)) == [13]
    loader = build_image_train_loader([Numbers(0, 5), Numbers(7, 9)], dataset_mixer=LastOnly, shuffle=False)
    assert rows(loader, 3) == [7, 8, 7]


def test_a_lazy_builder_fills_in_a_users_sampler_as_libai_does():
    config = LazyCall(build_image_train_loader)(
        dataset=[LazyCall(Numbers)(start=0, stop=3)], train_batch_size=2, sampler=LazyCall(Backwards)()
    )
    config.dataset[0].stop, config.consumed_samples, config.num_workers = 6, 1, 1
    assert batches(instantiate(config)) == [[4, 3], [2, 1], [0]]


def test_the_test_loader_gives_each_sample_once_over_the_ranks():
    shares = [
        rows(build_image_test_loader(Numbers(0, 7), test_batch_size=2, rank=rank, world_size=2)) for rank in (0, 1)
    ]
    assert shares == [[0, 1, 4, 5], [2, 3, 6]]


def test_a_list_of_pairs_is_one_dataset():
    assert batches(build_image_test_loader([(1, 2), (3, 4)], 2)) == [[[1, 3], [2, 4]]]


def test_each_dataset_is_split_and_like_parts_are_joined():
    datasets = [Numbers(0, 20), Numbers(20, 30)]
    loaders = build_train_valid_test_loader(datasets, 4, splits=[[8, 1, 1], [1, 1]], endless=False)
    train, valid, test = map(rows, loaders)
    assert (len(train), len(valid), len(test)) == (21, 7, 2)
    assert sorted(train + valid + test) == list(range(30))


def test_the_default_split_has_an_empty_test_part_and_can_be_consecutive():
    _, valid, test = build_train_valid_test_loader(Numbers(0, 10), split_shuffle=False)
    assert (rows(valid), rows(test)) == ([8, 9], [])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"weights": [1, 2]}, "one number for each of the 1"),
        ({"batch_size": 2, "train_batch_size": 3}, "give one"),
        ({"consumed_sample": 3}, "did you mean 'consumed_samples'"),
        ({"consumed_samples": 3, "endless": False}, "load_state_dict"),
    ],
)
def test_wrong_arguments_are_refused(options, cause):
    with pytest.raises(ConfigError, match=cause):
        build_image_train_loader(Numbers(0, 4), **options)


def test_a_python_config_is_served_with_its_own_code(serve, tmp_path):
    (tmp_path / "run.py").write_text(
        """
from dataservice import LazyCall, build_image_test_loader, build_image_train_loader

class Numbers:
    def __init__(self, stop, then):
        self.stop, self.then = stop, then
    def __len__(self):
        return self.stop
    def __getitem__(self, index):
        return self.then(index)

_numbers = LazyCall(Numbers)(stop=2, then=lambda index: 10 * index)
dataloader = {
    "train": LazyCall(build_image_train_loader)(dataset=[_numbers, _numbers], batch_size=5),
    "test": LazyCall(build_image_test_loader)(dataset=_numbers, batch_size=2, collate_fn=sum),
}
"""
    )
    server = serve(tmp_path / "run.py", "--set", "dataloader.train.dataset.1.stop=3")
    assert sorted(rows(DataLoaderClient(server.url, "train"), 1)) == [0, 0, 10, 10, 20]
    assert rows(DataLoaderClient(server.url, "test-data", batch_size=2)) == [0, 10]
    assert batches(DataLoaderClient(server.url, "test")) == [10]
