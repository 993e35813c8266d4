import json
import os

import numpy as np
import pytest
import torch

from dataservice_client import ConfigError, ranks
from tests.processes import run_ranks, write_script


@pytest.fixture
def launch(monkeypatch):
    for name in list(os.environ):
        if name.endswith(("RANK", "WORLD_SIZE")) or name.startswith(("SLURM_", "OMPI_", "PADDLE_")):
            monkeypatch.delenv(name)

    def set_variables(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))

    return set_variables


@pytest.mark.parametrize(
    ("variables", "place", "local"),
    [
        ({}, (0, 1), 1),
        ({"RANK": 5, "WORLD_SIZE": 8, "LOCAL_WORLD_SIZE": 4}, (5, 8), 4),
        ({"RANK": 5, "WORLD_SIZE": 512}, (5, 512), 8),
        ({"PADDLE_TRAINER_ID": 1, "PADDLE_TRAINERS_NUM": 4, "PADDLE_LOCAL_SIZE": 2}, (1, 4), 2),
        ({"OMPI_COMM_WORLD_RANK": 2, "OMPI_COMM_WORLD_SIZE": 3, "OMPI_COMM_WORLD_LOCAL_SIZE": 1}, (2, 3), 1),
        ({"SLURM_PROCID": 9, "SLURM_STEP_NUM_TASKS": 39, "SLURM_STEP_TASKS_PER_NODE": "3(x12),3"}, (9, 39), 3),
        ({"SLURM_PROCID": 0, "SLURM_NTASKS": 8}, (0, 1), 1),
        (
            {"SLURM_PROCID": 1, "SLURM_STEP_NUM_TASKS": 2, "RANK": 6, "WORLD_SIZE": 16, "LOCAL_WORLD_SIZE": 8},
            (6, 16),
            8,
        ),
    ],
)
def test_each_launcher_is_understood(launch, variables, place, local):
    launch(**variables)
    assert (ranks.resolve(None, None), ranks.local_world_size()) == (place, local)


def test_explicit_numbers_win(launch):
    launch(RANK=5, WORLD_SIZE=8)
    assert [ranks.resolve(*given) for given in [(1, 2), (None, 1), (3, None)]] == [(1, 2), (0, 1), (3, 8)]
    assert ranks.Place(np.int64(1), np.int64(2)).found == (1, 2)


@pytest.mark.parametrize(
    ("variables", "given", "message"),
    [
        ({"RANK": "first", "WORLD_SIZE": 2}, (None, None), "RANK='first'"),
        ({"RANK": 5, "WORLD_SIZE": 8}, (None, 2), "needs a rank too"),
        ({}, (2, 2), "ranks count from 0"),
        ({}, (1, None), "world_size of 1"),
    ],
)
def test_an_impossible_place_is_refused(launch, variables, given, message):
    launch(**variables)
    with pytest.raises(ConfigError, match=message):
        ranks.resolve(*given)


def test_the_place_is_found_at_first_use_and_being_alone_is_not_final(launch, server):
    eight = {"type": "SubsetSampler", "args": {"indices": range(8)}}
    early, late = (server.client("demo", batch_size=2, sampler=eight) for _ in range(2))
    assert len(early) == 4
    launch(RANK=1, WORLD_SIZE=2)
    for loader in (early, late):
        assert [loader.info.indices.tolist() for _ in loader] == [[2, 3], [6, 7]]
    launch(RANK=0, WORLD_SIZE=1)
    assert len(early) == 2


def test_torch_distributed_knows_better_than_the_variables(server, tmp_path):
    script = """
        import os, sys, torch
        from dataservice_client import DataLoaderClient

        loader = DataLoaderClient(sys.argv[1], "demo", batch_size=2)
        torch.distributed.init_process_group("gloo", rank=1 - int(os.environ["RANK"]), world_size=2)
        next(iter(loader))
        print(loader.info.indices.tolist())
        torch.distributed.barrier()
    """
    assert list(map(json.loads, run_ranks(write_script(tmp_path, script), server.url))) == [[2, 3], [0, 1]]


def test_ranks_that_would_shuffle_differently_are_refused(tmp_path):
    script = """
        import torch, dataservice
        from dataservice_client import ConfigError

        torch.distributed.init_process_group("gloo")
        own = {"generator": torch.Generator().manual_seed(10 + torch.distributed.get_rank())}
        for options in (
            {"shuffle": True},
            {"shuffle": True, "seed": 1},
            {"shuffle": True, "distributed": False, **own},
            {"sampler": torch.utils.data.DistributedSampler(range(8)), **own},
            {"shuffle": True, **own},
        ):
            try:
                print(len(list(dataservice.DataLoader(range(8), 2, **options))), end=" ")
            except ConfigError as error:
                print("same seed" in str(error), end=" ")
        torch.distributed.barrier()
    """
    assert sorted(run_ranks(write_script(tmp_path, script))) == ["2 2 4 2 2 ", "2 2 4 2 True "]


def test_tensor_parallel_peers_get_the_same_bytes_made_once(serve, tmp_path):
    dataset = """
        import os, random

        class Logged:
            def __len__(self):
                return 16

            def __getitem__(self, index):
                draw = random.random()
                with open(os.path.dirname(__file__) + "/reads", "a") as file:
                    file.write(f"{draw} ")
                return index, draw
    """
    write_script(tmp_path, dataset, "logged.py")
    server = serve({"datasets": {"logged": {"type": "logged.Logged"}}})
    loaders = [server.client("logged", batch_size=2, shuffle=True, rank=n % 2, world_size=2) for n in range(4)]
    steps = [[[part.tolist() for part in batch] for batch in step] for step in zip(*loaders, strict=True)]
    assert all(step[:2] == step[2:] for step in steps)
    assert sorted(index for step in steps for indices, _ in step[:2] for index in indices) == list(range(16))
    reads = (tmp_path / "reads").read_text().split()
    assert {reads.count(str(draw)) for step in steps for _, draws in step for draw in draws} == {1}


def test_a_client_inside_a_dataloader_worker_is_refused(server):
    class Wrapped(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(server.client("demo", batch_size=2, framework="torch"))

    assert len(next(iter(torch.utils.data.DataLoader(Wrapped(), None)))["label"]) == 2
    with pytest.raises(ConfigError, match="inside a DataLoader worker"):
        next(iter(torch.utils.data.DataLoader(Wrapped(), None, num_workers=1)))
