"""Finds this process's data-parallel position."""

import operator
import os
import re
import sys
from collections.abc import Callable, Mapping
from typing import Any

from .errors import ConfigError

# In order of precedence: a launcher that runs inside a SLURM or MPI task knows better than the task.
_LAUNCHERS = (
    ("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"),
    ("PADDLE_TRAINER_ID", "PADDLE_TRAINERS_NUM", "PADDLE_LOCAL_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    # Not SLURM_NTASKS: a batch script sees that too, although it runs as one process.
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_TASKS_PER_NODE"),
)
_USUAL_NODE = 8
_orders: dict[str, list[str]] = {}
"""For each fingerprint, the orders in which this process has read it."""


def _launcher() -> tuple[str, str, str] | None:
    return next((names for names in _LAUNCHERS if os.environ.get(names[0]) and os.environ.get(names[1])), None)


def _torch_distributed() -> Any:
    distributed = sys.modules.get("torch.distributed")
    return distributed if distributed and distributed.is_available() and distributed.is_initialized() else None


def _discover() -> tuple[int, int]:
    if distributed := _torch_distributed():
        return distributed.get_rank(), distributed.get_world_size()
    if not (names := _launcher()):
        return 0, 1
    rank, size = (os.environ[name] for name in names[:2])
    try:
        return int(rank), int(size)
    except ValueError:
        raise ConfigError(f"{names[0]}={rank!r} and {names[1]}={size!r} must be integers") from None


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


class Place:
    """A loader's rank and world size, found at first use.

    Being alone is never final: scripts call `len(loader)` before their framework has started the other processes.
    """

    def __init__(self, rank: int | None, world_size: int | None) -> None:
        self._rank = None if rank is None else operator.index(rank)
        self._world_size = None if world_size is None else operator.index(world_size)
        self._found: tuple[int, int] | None = None

    @property
    def found(self) -> tuple[int, int]:
        self._found = self._found or resolve(self._rank, self._world_size)
        return self._found

    def moved(self) -> bool:
        """Look again if this process seemed to be alone, and say whether it has turned out not to be."""
        if self._found != (0, 1):
            return False
        self._found = resolve(self._rank, self._world_size)
        return self._found != (0, 1)

    def check_same_order(self, known: Callable[[], Mapping[str, Any]]) -> None:
        """Refuse an order that differs from another rank's, as with `seed + rank`: their shares would overlap.

        The first rank to arrive leaves its order in torch's store, so no rank waits for another.
        """
        distributed = _torch_distributed()
        if not distributed or self._rank is not None or self.found[1] == 1:
            return
        facts = known()
        orders = _orders.setdefault(facts["fingerprint"], [])
        if facts["world_size"] == 1 or facts["sharded"] or facts["order"] in orders:
            return
        key = f"dataservice/{facts['fingerprint']}/{len(orders)}"
        if (
            distributed.distributed_c10d._get_default_store().compare_set(key, "", facts["order"]).decode()
            != facts["order"]
        ):
            raise ConfigError(
                f"rank {self.found[0]} would read {facts['dataset']!r} in another order than its peers, and their "
                "shares would overlap; give all ranks the same seed, generator and sampler, or set distributed=False"
            )
        orders.append(facts["order"])


def local_world_size() -> int:
    """Return how many of the job's processes run on this node; an estimate if the launcher does not say."""
    names = _launcher()
    # SLURM lists every node's count, as in "4(x2),3".
    counts = re.findall(r"(?:^|,)([1-9]\d*)", os.environ.get(names[2], "")) if names else []
    return max(map(int, counts)) if counts else max(1, min(_discover()[1], _USUAL_NODE))


def refuse_loader_workers() -> None:
    for name in ("torch.utils.data", "paddle.io"):
        module = sys.modules.get(name)
        if module and module.get_worker_info() is not None:
            raise ConfigError(
                "this loader is running inside a DataLoader worker, where each worker would deliver every batch; "
                "iterate over it directly, or wrap it with num_workers=0"
            )
