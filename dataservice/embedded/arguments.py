"""What torch's and Paddle's DataLoader arguments mean here."""

import operator
import sys
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ByteSize, Field

from dataservice import limits
from dataservice.config.specs import PoolSpec, Spec
from dataservice.sampling.user import RANKS, WORLD_SIZES
from dataservice_client.loader import DEFAULT_TIMEOUT

_IMPLIED = ("torch", "paddle", "jax")
_SERVERS_PREFETCH = 2


def _start_method(context: Any) -> Any:
    return context.get_start_method() if hasattr(context, "get_start_method") else context


def _integer(value: Any) -> Any:
    return operator.index(value) if hasattr(value, "__index__") else value


class Processes(Spec):
    """The settings of a loader's own processes."""

    num_workers: Annotated[int, BeforeValidator(_integer)] = Field(ge=0, le=limits.WORKERS)
    persistent_workers: bool | None
    multiprocessing_context: Annotated[Literal["fork", "spawn", "forkserver"] | None, BeforeValidator(_start_method)]
    prefetch_factor: int | None = Field(ge=1)
    timeout: float | None = Field(ge=0)
    deadline: float | None = Field(gt=0, le=1e9)
    cache_size: ByteSize | None = Field(le=1 << 45)
    cache_dir: Path | None

    @property
    def spawn(self) -> bool:
        return self.multiprocessing_context not in (None, "fork")

    @property
    def pool(self) -> PoolSpec:
        """By default a sample may take as long as the script is willing to wait for a batch."""
        deadline = self.deadline or min(max(PoolSpec().deadline, self.timeout or 0), 1e9)
        return PoolSpec(workers=self.num_workers, deadline=deadline)

    @property
    def patience(self) -> float:
        """By default, long enough for a sample that hangs to be tried three times and named."""
        return self.timeout or max(DEFAULT_TIMEOUT, 4 * (self.deadline or 0))

    @property
    def prefetch(self) -> int | None:
        """The server keeps two batches ahead for each worker; a larger factor also deepens the client's queue."""
        deeper = self.num_workers and (self.prefetch_factor or 0) > _SERVERS_PREFETCH
        return (self.prefetch_factor or 0) * self.num_workers if deeper else None


def implied_framework(dataset: Any) -> str:
    """Return the framework of a dataset's base class, or else one that the script has imported."""
    bases = {base.__module__.partition(".")[0] for base in type(dataset).__mro__}
    return next((name for among in (bases, sys.modules) for name in _IMPLIED if name in among), "numpy")


def knows_its_rank(iterable: Any) -> bool:
    """Say whether an iterable dataset seems to shard itself, as those written for torch have to."""
    if getattr(iterable, "_distributed", None) is not None:  # Hugging Face's split_dataset_by_node.
        return True
    if all(any(hasattr(iterable, name) for name in names) for names in (RANKS, WORLD_SIZES)):
        return True
    ours = (kind for kind in type(iterable).__mro__ if not kind.__module__.startswith(("torch.", "datasets.")))
    methods = (getattr(method, "__code__", None) for kind in ours for method in vars(kind).values())
    return any("get_rank" in code.co_names or "RANK" in code.co_consts for code in methods if code)
