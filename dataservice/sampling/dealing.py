"""Deals the positions of an epoch to the ranks, step by step."""

from dataclasses import dataclass

from dataservice.config.specs import Tail
from dataservice_client.errors import ConfigError


@dataclass(frozen=True)
class Dealing:
    """One rank's share of each step. A step depends only on its offset and the epoch's length (None if endless)."""

    batch_size: int = 1
    rank: int = 0
    world_size: int = 1
    tail: Tail = "exact"
    drop_last: bool = False

    @property
    def global_batch(self) -> int:
        return self.batch_size * self.world_size

    @property
    def lookahead(self) -> int:
        """With this many positions left, or more, the next step is a full one and not the last."""
        return 2 * self.global_batch

    def check(self, offset: int, length: int | None) -> None:
        """Refuse a rest of an epoch that the tail rule cannot deal."""
        if length is None or self.tail != "exact" or self.drop_last or offset >= length:
            return
        left = length - offset
        if left < self.world_size or (self.batch_size == 1 and left % self.world_size):
            raise ConfigError(
                f"tail='exact' cannot deal {left} items to {self.world_size} ranks, {self.batch_size} at a time, with "
                "each item once and equal step counts; choose tail='pad' (filler is false in info.valid), "
                "tail='uneven' (some ranks take a step fewer) or drop_last=True"
            )

    def advance(self, offset: int, length: int | None) -> int:
        """Return the offset after the step at `offset`, or `offset` itself if the epoch has no more steps."""
        full = self.global_batch
        if length is None:
            return offset + full
        left = length - offset
        if left < full:
            return offset if self.drop_last or left <= 0 else length
        if self.tail == "exact" and not self.drop_last and full < left < full + self.world_size:
            return length - self.world_size  # Leave one for each rank.
        return offset + full

    def positions(self, offset: int, end: int) -> range:
        """Return this rank's part of the step from `offset` to `end`.

        Positions at or past `end` are filler: they wrap round to the start of the epoch.
        """
        share, extra = divmod(end - offset, self.world_size)
        if extra and self.tail == "pad":
            share, extra = share + 1, 0
        start = offset + self.rank * share + min(self.rank, extra)
        return range(start, start + share + (self.rank < extra))

    def step_at(self, offset: int) -> int:
        return -(-offset // self.global_batch)

    def offset_of(self, step: int, length: int | None) -> int:
        """Return where a step starts in an unbroken epoch; past the last step, an offset that has no step."""
        if step == 0:
            return 0
        before = (step - 1) * self.global_batch
        return self.advance(before, length)

    def steps(self, length: int) -> int:
        """Return how many batches this rank gets in a whole epoch."""
        full, left = divmod(length, self.global_batch)
        if not left or self.drop_last:
            return full
        return full + (self.tail != "uneven" or self.rank < left)
