"""Puts samples of similar length into the same step."""

import functools
from typing import Annotated

import numpy as np
from pydantic import Field, Strict

from dataservice import hashing
from dataservice.hashing import Indices
from dataservice.sampling.arguments import Flag, Integers, Seed, Size, checked
from dataservice.sampling.base import Sampler
from dataservice.sampling.order import Order, Setting, slots_by_number
from dataservice.sampling.permutation import Passes
from dataservice_client.errors import ConfigError

_GROUPS_A_WINDOW = 64
_LONGEST_WINDOW = 1 << 22


class LengthBucketSampler(Sampler):
    """Every sample once, with similar lengths on all ranks in a step, so that little is padding.

    The shuffled samples are cut into windows of `window_size` (default: 64 groups). Each window is sorted by length,
    longest first, and cut into groups of `group_size`, which are shuffled. Make `group_size` the global batch size or
    a multiple of it; the order does not depend on the batch or world size. Without `shuffle`, windows are only sorted.
    Lengths are those of the samples' `field` (default: their tokens), or else `lengths`, one for each sample. `seed`
    replaces the loader's.
    """

    @checked
    def __init__(
        self,
        group_size: Size = 256,
        window_size: Annotated[int, Field(strict=True, ge=1, le=_LONGEST_WINDOW)] | None = None,
        shuffle: Flag = True,
        field: Annotated[str, Strict(), Field(max_length=1024)] | None = None,
        *,
        lengths: Integers | None = None,
        seed: Seed | None = None,
        child: Sampler | None = None,
    ) -> None:
        super().__init__(None, child)
        self.group_size, self.shuffle, self.field, self.lengths = group_size, shuffle, field, lengths
        self.window_size = window_size or group_size * min(_GROUPS_A_WINDOW, _LONGEST_WINDOW // group_size)
        if self.window_size % group_size:
            raise ConfigError(
                f"LengthBucketSampler: window_size={window_size} must be a multiple of group_size={group_size}"
            )

    def own_size(self) -> int | None:
        return None if self.lengths is None else len(self.lengths)

    def pick(self, below: Order, setting: Setting, key: int) -> Order:
        lengths = setting.data.lengths(self.field) if self.lengths is None else np.asarray(self.lengths)
        if len(lengths) != (setting.data.length or 0):
            raise ConfigError(f"LengthBucketSampler has {len(lengths)} lengths for {setting.data.length} samples")
        size, group = below.length, self.group_size
        unsorted = Order.shuffled(key, size, size) if self.shuffle else Order.plain(size)

        @functools.lru_cache(4)
        def window(epoch: int, number: int) -> Indices:
            start = number * self.window_size
            rows = unsorted.at(epoch, np.arange(start, min(start + self.window_size, size)))
            rows = rows[np.argsort(-lengths[below.at(epoch, rows)].astype(np.int64), kind="stable")]
            # A short last group stays last: anywhere else it would put every later step across two groups.
            if self.shuffle and (whole := len(rows) // group):
                groups = rows[: whole * group].reshape(whole, group)
                groups[:] = groups[Passes(hashing.key(key, epoch, number), whole).first(np.arange(whole))]
            return rows

        def at(epoch: int, positions: Indices) -> Indices:
            numbers, rows = np.divmod(positions, self.window_size)
            for number, inside in slots_by_number(numbers):
                rows[inside] = window(epoch, number)[rows[inside]]
            return rows

        return Order(size, at, fixed=below.fixed and not self.shuffle)
