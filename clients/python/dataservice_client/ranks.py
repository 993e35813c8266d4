"""Finds this process's data-parallel position."""

import os
import sys

from .errors import ConfigError

# In order of precedence: a launcher that runs inside a SLURM or MPI task knows better than the task.
_LAUNCHERS = (
    ("RANK", "WORLD_SIZE"),
    ("PADDLE_TRAINER_ID", "PADDLE_TRAINERS_NUM"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    # Not SLURM_NTASKS: a batch script sees that too, although it runs as one process.
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)


def _discover() -> tuple[int, int]:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    for rank, size in _LAUNCHERS:
        if os.environ.get(rank) and os.environ.get(size):
            try:
                return int(os.environ[rank]), int(os.environ[size])
            except ValueError:
                found = f"{rank}={os.environ[rank]!r} and {size}={os.environ[size]!r}"
                raise ConfigError(f"{found} must be integers") from None
    return 0, 1


def resolve(rank: int | None, world_size: int | None) -> tuple[int, int]:
    if rank is None or world_size is None:
        found_rank, found_size = _discover()
        if rank is None and world_size not in (None, 1, found_size):
            raise ConfigError(f"world_size={world_size} needs a rank too: the launcher reports {found_size} processes")
        world_size = found_size if world_size is None else world_size
        rank = (found_rank if world_size > 1 else 0) if rank is None else rank
    if not 0 <= rank < world_size:
        raise ConfigError(f"rank={rank} is not in a world_size of {world_size}; ranks count from 0")
    return rank, world_size


def refuse_loader_workers() -> None:
    for name in ("torch.utils.data", "paddle.io"):
        module = sys.modules.get(name)
        if module and module.get_worker_info() is not None:
            raise ConfigError(
                "this loader is running inside a DataLoader worker, where each worker would deliver every batch; "
                "iterate over it directly, or wrap it with num_workers=0"
            )
