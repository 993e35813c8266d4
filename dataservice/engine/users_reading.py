"""Reads a user's dataset as if the global generators were seeded before each sample, at less cost than that."""

import time
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from dataservice.engine.rows import Rows
from dataservice.hashing import derive, key
from dataservice.seeding import drawn_since, noting_use, seed_globals
from dataservice.sources.base import Source
from dataservice_client.errors import DataServiceError

_READ = key("read")
_CHEAP_SECONDS = 200e-6


class UsersReading:
    """Seeding Python's and NumPy's generators costs several times what a cheap sample does.

    So after a first batch of cheap samples, one that went unused is left unseeded, and watched. Should it be used
    after all, that batch is read again with seeds, and so is every later one: the result is the same either way.
    """

    def __init__(self, source: Source) -> None:
        self._source = source
        self._unused: set[str] | None = None

    def read(self, rows: Rows, *, careful: bool) -> Rows:
        if not careful and (together := self._source.read_together(rows.indices.tolist())) is not None:
            return replace(rows, samples=together)
        keys = derive(rows.keys, _READ).tolist()
        if self._unused:
            trial: Rows | None = replace(rows, samples=list(rows.samples), faults=replace(rows.faults, skip=False))
            with noting_use(keys[0]) as used:
                try:
                    trial = trial and self._each(trial, keys, self._unused)
                except DataServiceError:
                    trial = None
            if trial and not used & self._unused:
                return replace(rows, samples=trial.samples)
            self._unused -= used
        began = time.perf_counter()
        done = self._each(rows, keys, ())
        if self._unused is None:
            cheap = time.perf_counter() - began < _CHEAP_SECONDS * len(rows)
            self._unused = {"python", "numpy"} - drawn_since(keys[-1]) if cheap else None
        return done

    def _each(self, rows: Rows, keys: list[int], unseeded: Collection[str]) -> Rows:
        read = self._source.read

        def seeded(row: int, index: int, _: Any) -> Any:
            seed_globals(keys[row], unseeded)
            return read(index)

        return rows.map(seeded, users=True)
