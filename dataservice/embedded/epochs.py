"""Notices when a script calls `set_epoch` on its own sampler or dataset rather than on the loader."""

import operator
import re
from collections.abc import Iterable, Iterator
from typing import Any

_EPOCH = re.compile(r"_*(cur_|curr_|current_)?epoch")


class _Noted(int):
    """Stands in a sampler for its epoch. `set_epoch` replaces it, which shows even if the number stays the same."""

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (int(self),)


def _wrapped(sampler: Any) -> Iterator[Any]:
    """Yield a sampler and those that it wraps, as torch's BatchSampler does, innermost first."""
    for name in ("sampler", "batch_sampler"):
        if isinstance(inner := getattr(sampler, name, None), Iterable) and inner is not sampler:
            yield from _wrapped(inner)
    yield sampler


class ScriptEpochs:
    def __init__(self, samplers: Iterable[Any], iterable_dataset: Any) -> None:
        self._owners = [one for sampler in samplers for one in _wrapped(sampler) if hasattr(one, "set_epoch")]
        self._noted: list[int] = []
        self._unchanged: Iterable[int] = (0,)  # What a sampler that has no mark yet holds if nobody has set it.
        self._dataset = iterable_dataset if hasattr(iterable_dataset, "set_epoch") else None
        self._datasets_epoch = 0

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_noted": [], "_unchanged": [int(epoch) for epoch in self._noted]}

    def chosen(self, last: int) -> int | None:
        """Return the epoch that the script has set since the previous call. The loader itself was at `last`."""
        chosen, noted = None, []
        for fields in (getattr(owner, "__dict__", {}) for owner in self._owners):
            for name in [name for name in fields if _EPOCH.fullmatch(name) and hasattr(fields[name], "__index__")]:
                epoch = fields[name]
                if not any(epoch is seen for seen in self._noted) and epoch >= 0 and epoch not in self._unchanged:
                    chosen = operator.index(epoch)
                fields[name] = epoch if isinstance(epoch, _Noted) else _Noted(epoch)
                noted.append(fields[name])
        self._noted, self._unchanged = noted, ()

        # The engine calls a dataset's `set_epoch` too, and this process may see that, so only a new number counts.
        number: Any = getattr(self._dataset, "epoch", getattr(self._dataset, "_epoch", None))
        if hasattr(number, "__index__"):
            epoch = operator.index(number)
            if epoch >= 0 and epoch not in (self._datasets_epoch, last):
                chosen = epoch
            self._datasets_epoch = epoch
        return chosen
