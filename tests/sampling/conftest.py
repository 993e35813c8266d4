import itertools

import numpy as np
import pytest

from dataservice.config import live
from dataservice.config.context import Bound
from dataservice.config.specs import Component, LoaderOptions, parse
from dataservice.sampling.schedule import Data, schedule


@pytest.fixture
def plan(context):
    """Make a schedule over `data` (a length, or a Data). A sampler is a spec or a live object."""
    held = []

    def bind(sampler):
        if sampler is None:
            return None
        if not isinstance(sampler, dict | str):
            held.append(sampler := live.hold(sampler))
        return Bound(parse(Component, sampler), context)

    def plan(data, sampler=None, batch_sampler=None, rank=0, world_size=1, labels=None, lengths=None, **options):
        if not isinstance(data, Data):
            data = Data(data, {"label": None if labels is None else np.asarray(labels)}.get, lambda field: lengths)
        return schedule(LoaderOptions(**options), bind(sampler), bind(batch_sampler), data, rank, world_size)

    yield plan
    for name in held:
        live.release(name)


@pytest.fixture
def order():
    """Read a schedule's whole epoch, or its first `count` positions."""

    def order(made, epoch=0, count=None):
        if made.spooled:
            return list(itertools.islice(made.items(epoch), count))
        positions = np.arange(made.length if count is None else count)
        if made.whole_batches:
            return [made.batch(epoch, position).tolist() for position in positions.tolist()]
        return made.indices(epoch, positions).tolist()

    return order


@pytest.fixture
def batches(order):
    """Deal a schedule's epoch to its rank, filler included. An endless one stops after `steps`."""

    def batches(made, epoch=0, offset=None, steps=None):
        dealing, offset, dealt = made.dealing, made.start if offset is None else offset, []
        items = order(made, epoch, offset + steps * dealing.global_batch if made.endless else None)
        dealing.check(offset, len(items))
        while (end := dealing.advance(offset, len(items))) > offset:
            if mine := [items[position % len(items)] for position in dealing.positions(offset, end)]:
                dealt.append(mine[0] if made.whole_batches else mine)
            offset = end
        return dealt

    return batches
