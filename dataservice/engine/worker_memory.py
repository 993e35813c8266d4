"""Keeps the workers' own memory, which users' code decides, within what the budget leaves of the machine."""

from collections.abc import Sequence

from dataservice.engine.budget import private_bytes
from dataservice.engine.pool import OVERFLOW, Member

_LEAST_GROWTH = 128 << 20


def police(members: Sequence[Member], limit: int, budget: int, held: int) -> None:
    """Act before the kernel does, which may kill a whole container. `held` is the part of `budget` that is in use.

    A worker that has leaked is replaced between two tasks. One that would exhaust the machine is killed at once.
    """
    own = {each: max(0, private_bytes(each.child.pid) - each.inherited) for each in members if not each.child.dying}
    for member, size in own.items():
        if member.warm and member.settled is None:
            member.settled = size
    total = sum(own.values())
    if total and total > limit * 0.9 - held and own[largest := max(own, key=own.__getitem__)] > _LEAST_GROWTH:
        largest.child.kill(f"{OVERFLOW}: it held {own[largest] >> 20} MiB, and the limit is {limit >> 20} MiB in all")
    elif total > (limit - budget) * 0.6:
        growth = {each: size - each.settled for each, size in own.items() if each.settled is not None}
        if growth and growth[leaking := max(growth, key=growth.__getitem__)] > _LEAST_GROWTH:
            leaking.retire(f"it has grown by {growth[leaking] >> 20} MiB")
