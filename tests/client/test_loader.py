import asyncio
import itertools
import json
import pickle
import time

import numpy as np
import pytest

from dataservice_client import ConfigError, DataLoaderClient, DataServiceError, NotFound, StateMismatch, Unavailable
from tests.batches import digest, in_rank_order, order, run

TRANSPORTS = ("http", "websocket", "shared")


def ranks(lab, name, world_size, **options):
    return [lab.client(name, rank=rank, world_size=world_size, **options) for rank in range(world_size)]


def through_json(state):
    return json.loads(json.dumps(state))


def test_epochs_reshuffle_by_themselves_and_set_epoch_selects_one(lab):
    loader = lab.client("n21", batch_size=4, shuffle=True)
    epochs = [order(loader) for _ in range(3)]
    assert len({str(epoch) for epoch in epochs}) == 3
    assert all(sorted(itertools.chain(*epoch)) == list(range(21)) for epoch in epochs)
    for _ in range(2):
        loader.set_epoch(1)
        assert order(loader) == epochs[1]
    assert order(loader) == epochs[2]


def test_an_iteration_that_was_broken_off_uses_up_its_epoch_but_one_that_delivered_nothing_does_not(lab):
    loader = lab.client("n21", batch_size=4)
    iter(loader)
    next(iter(loader))
    assert loader.info.epoch == 0
    next(loader())
    assert (loader.info.epoch, loader.info.step) == (1, 0)


def test_a_rank_that_peeked_must_select_its_epoch(lab):
    loader = lab.client("n21", batch_size=4, shuffle=True, rank=1, world_size=2)
    next(iter(loader))
    with pytest.raises(ConfigError, match="set_epoch"):
        iter(loader)
    loader.set_epoch(0)
    assert len(order(loader)) == len(loader) == 3


@pytest.mark.parametrize("world_size", [1, 2, 4, 8])
def test_every_sample_arrives_once_with_equal_step_counts(lab, world_size):
    loaders = ranks(lab, "n21", world_size, batch_size=4, shuffle=True)
    batches = [order(loader) for loader in loaders]
    assert in_rank_order(batches) == in_rank_order([order(lab.client("n21", batch_size=5, shuffle=True))])
    assert {len(each) for each in batches} == {len(loader) for loader in loaders} == {len(batches[0])}


def test_the_ranks_batches_joined_are_the_global_batch_pixel_for_pixel(lab):
    whole = next(iter(lab.client("train", batch_size=12)))
    parts = [next(iter(loader)) for loader in ranks(lab, "train", 3, batch_size=4)]
    assert np.array_equal(np.concatenate([part["image"] for part in parts]), whole["image"])


def test_padding_is_marked_and_wraps_round(lab):
    last = []
    for loader in ranks(lab, "n21", 4, batch_size=4, tail="pad"):
        *_, (_, labels) = loader
        last.append((labels.tolist(), loader.info.valid.tolist()))
    assert last == [([16, 17], [True] * 2), ([18, 19], [True] * 2), ([20, 0], [True, False]), ([1, 2], [False] * 2)]


def test_uneven_ranks_take_a_step_fewer_and_end_in_the_same_state(lab):
    loaders = ranks(lab, "n3", 4, batch_size=2, tail="uneven")
    assert [order(loader) for loader in loaders] == [[[0]], [[1]], [[2]], []]
    assert [len(loader) for loader in loaders] == [1, 1, 1, 0]
    assert len({json.dumps(loader.state_dict()) for loader in loaders}) == 1


def test_drop_last_drops_other_samples_each_epoch(lab):
    loader = lab.client("n21", batch_size=8, shuffle=True, drop_last=True)
    first, second = (set(itertools.chain(*order(loader))) for _ in range(2))
    assert len(first) == len(second) == 16
    assert first != second


@pytest.mark.parametrize("name", ["n1", "n3"])
def test_too_few_samples_for_the_ranks_is_an_immediate_error_on_every_rank(lab, name):
    for loader in ranks(lab, name, 4, batch_size=2):
        with pytest.raises(ConfigError, match="tail='pad'"):
            list(loader)


def test_an_empty_dataset_gives_empty_epochs(lab):
    for loader in ranks(lab, "n0", 2, batch_size=2, shuffle=True):
        assert (len(loader), list(loader), list(loader)) == (0, [], [])


def test_a_loader_that_is_not_distributed_gives_every_caller_everything(lab):
    assert in_rank_order([order(lab.client("n21", rank=2, world_size=4, distributed=False))]) == list(range(21))


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_resume_at_every_step_equals_the_unbroken_run(lab, transport):
    loader = lab.client("train", transport=transport)
    states, unbroken = [through_json(loader.state_dict())], []
    for batch in itertools.chain.from_iterable([loader] * 3):
        unbroken.append((loader.info.epoch, loader.info.indices.tolist(), digest(batch)))
        states.append(through_json(loader.state_dict()))
        assert loader.info.state == states[-1]
    for done, state in enumerate(states[: len(loader) + 2]):
        resumed = lab.client("train", transport=transport)
        resumed.load_state_dict(state)
        assert resumed.state_dict() == state
        rest = run(resumed, 2)
        assert rest == unbroken[done : (done // len(loader) + 2) * len(loader)]


@pytest.mark.parametrize(("world_size", "batch_size", "tail"), [(2, 8, "exact"), (3, 5, "exact"), (5, 1, "uneven")])
def test_a_state_resumes_on_another_world_size(lab, world_size, batch_size, tail):
    everything = in_rank_order([order(lab.client("n101", shuffle=True, batch_size=50))])
    before = ranks(lab, "n101", 4, batch_size=4, shuffle=True)
    seen = [[labels.tolist() for _, labels in itertools.islice(loader, 2)] for loader in before]
    after = ranks(lab, "n101", world_size, batch_size=batch_size, shuffle=True, tail=tail)
    for loader in after:
        loader.load_state_dict(before[0].state_dict())
        loader.set_epoch(0)
    assert in_rank_order(seen) + in_rank_order([order(loader) for loader in after]) == everything


def test_after_an_epochs_last_batch_that_epoch_is_empty_and_the_next_is_whole(lab):
    loader = lab.client("n21", batch_size=8)
    list(loader)
    resumed = lab.client("n21", batch_size=8)
    resumed.load_state_dict(loader.state_dict())
    resumed.set_epoch(0)
    assert order(resumed) == []
    assert len(order(resumed)) == 3
    assert resumed.info.epoch == 1


def test_a_stored_state_of_format_1_resumes_the_same_order(lab):
    loader = lab.client("n21", batch_size=4, shuffle=True, seed=7)
    identity = {"fingerprint": "a1919d5d9bfb867b1938b82e941098ad", "order": "df589efd53a3bf05323a833062768b9c"}
    loader.load_state_dict({"version": 1, **identity, "epoch": 2, "offset": 8, "finished": False})
    assert order(loader) == [[7, 1, 12, 9], [0, 13, 18, 3], [15, 14, 17, 10], [4]]


@pytest.mark.parametrize(
    ("name", "options", "change", "cause"),
    [
        ("n101", {}, {}, "other data"),
        ("n21", {"seed": 1}, {}, "another order"),
        ("n21", {"shuffle": False}, {}, "another order"),
        ("n21", {}, {"version": 2}, "format version 2"),
        ("n21", {}, {"offset": "4"}, "damaged"),
    ],
)
def test_a_state_from_elsewhere_is_refused(lab, name, options, change, cause):
    state = lab.client("n21", shuffle=True).state_dict() | change
    with pytest.raises(StateMismatch, match=cause):
        lab.client(name, **{"shuffle": True, **options}).load_state_dict(state)


def test_a_billion_shuffled_samples_resume_near_their_end(lab):
    loader = lab.client("billion", batch_size=64, shuffle=True)
    loader.load_state_dict(loader.state_dict() | {"offset": 10**9 - 100})
    assert [len(indices) for indices in order(loader)] == [64, 36]
    assert len(loader) == 10**9 // 64


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_batches_that_a_slow_reader_keeps_are_its_own(lab, transport):
    kept = []
    for values, _ in lab.client("wide", batch_size=4, transport=transport):
        kept.append(values[:, ::2])  # A view alone must keep the memory.
        values += 1
        time.sleep(0.005)
    assert np.array_equal(np.concatenate(kept), np.arange(1, 65)[:, None].repeat(1 << 14, axis=1))


def test_async_iteration_gives_the_same_batches_and_cancelling_loses_none(lab):
    async def read():
        batches = []
        async with lab.client("draws", batch_size=4) as loader:
            iterator = aiter(loader)
            for patience in itertools.cycle([0.0005, 10]):
                try:
                    batches.append(digest(await asyncio.wait_for(anext(iterator), patience)))
                except TimeoutError:
                    pass
                except StopAsyncIteration:
                    break
        return batches

    assert asyncio.run(read()) == [digest(batch) for batch in lab.client("draws", batch_size=4)]


def test_a_copy_made_by_pickle_goes_on_from_the_same_place(lab):
    loader = lab.client("n21", batch_size=4, shuffle=True)
    list(loader)
    assert order(pickle.loads(pickle.dumps(loader))) == order(loader)


def test_an_iteration_that_failed_never_looks_like_a_finished_epoch(lab):
    iterator = iter(lab.client("raising", batch_size=20))
    for _ in range(2):
        with pytest.raises(DataServiceError):
            next(iterator)


def test_auto_takes_shared_memory_on_the_servers_host(lab):
    loader = lab.client("n3")
    list(loader)
    assert (loader.stats.transport, loader.stats.batches, loader.stats.samples) == ("shared", 3, 3)


def test_the_verdict_names_a_slow_dataset_and_a_slow_trainer(lab):
    starved, busy = lab.client("draws", batch_size=24), lab.client("n3")
    for _ in range(10):
        list(starved)
    for _ in busy:
        time.sleep(0.2 + 10 * busy.stats.wait_seconds)
    assert (starved.stats.bottleneck, busy.stats.bottleneck) == ("read", "consumer")


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_mistakes_are_named(lab, transport):
    with pytest.raises(NotFound, match="did you mean 'train'"):
        list(lab.client("trian", transport=transport))
    with pytest.raises(ConfigError, match="did you mean 'batch_size'"):
        list(lab.client("train", batchsize=4, transport=transport))
    with pytest.raises(ConfigError, match=r"RandomCrop.*did you mean 'size'"):
        list(lab.client("train", transforms=[{"type": "RandomCrop", "args": {"sise": 4}}], transport=transport))


def test_mistakes_that_need_no_server_are_named_at_once():
    with pytest.raises(ConfigError, match="not a server's URL"):
        DataLoaderClient("localhost:8000", "demo")
    with pytest.raises(ConfigError, match="register your code"):
        DataLoaderClient("http://127.0.0.1:8000", "demo", collate_fn=lambda samples: samples)
    with pytest.raises(ConfigError, match="rank=2"):
        list(DataLoaderClient("http://127.0.0.1:8000", "demo", rank=2, world_size=2))


def test_a_server_that_is_not_there_is_named(unused_port):
    with pytest.raises(Unavailable, match=f"127.0.0.1:{unused_port}.*refused"):
        list(DataLoaderClient(f"http://127.0.0.1:{unused_port}", "demo", timeout=0.3))
