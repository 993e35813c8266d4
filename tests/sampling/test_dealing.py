import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from dataservice.sampling.dealing import Dealing
from dataservice_client.errors import ConfigError

sizes, lengths = st.integers(1, 9), st.integers(0, 200)
tails = st.sampled_from(["exact", "pad", "uneven"])
many = settings(max_examples=300, deadline=None)


def deal(length, batch_size, world_size, tail="exact", drop_last=False, offset=0):
    """Return each step as (offset, end, every rank's positions)."""
    ranks = [Dealing(batch_size, rank, world_size, tail, drop_last) for rank in range(world_size)]
    steps = []
    while (end := ranks[0].advance(offset, length)) != offset:
        assert {rank.advance(offset, length) for rank in ranks} == {end}
        steps.append((offset, end, [list(rank.positions(offset, end)) for rank in ranks]))
        offset = end
    return steps


def joined(steps):
    return [position for _, _, pieces in steps for piece in pieces for position in piece]


def possible(left, batch_size, world_size):
    """Whether some number of steps gives every rank between 1 and batch_size items a step."""
    return any(steps * world_size <= left <= steps * world_size * batch_size for steps in range(left + 1))


@many
@given(lengths, sizes, sizes, lengths)
def test_exact_gives_the_rest_once_in_equal_steps_whenever_that_is_possible(left, batch_size, world_size, offset):
    dealing, length = Dealing(batch_size, 0, world_size), offset + left
    if not possible(left, batch_size, world_size):
        with pytest.raises(ConfigError, match=r"pad.*uneven.*drop_last"):
            dealing.check(offset, length)
        return
    dealing.check(offset, length)
    steps = deal(length, batch_size, world_size, offset=offset)
    assert joined(steps) == list(range(offset, length))
    for number, (start, _, pieces) in enumerate(steps):
        dealing.check(start, length)
        counts = [len(piece) for piece in pieces]
        assert 1 <= min(counts) <= max(counts) <= min(batch_size, min(counts) + 1)
        assert number >= len(steps) - 2 or min(counts) == batch_size


@many
@given(lengths, sizes, sizes, lengths)
def test_pad_gives_equal_shapes_with_the_least_filler(left, batch_size, world_size, offset):
    steps = deal(offset + left, batch_size, world_size, "pad", offset=offset)
    assert joined(steps) == list(range(offset, offset + left + -left % world_size))
    assert all(len({len(piece) for piece in pieces}) == 1 for _, _, pieces in steps)


@many
@given(lengths, sizes, sizes, lengths)
def test_uneven_gives_the_rest_once_and_only_the_last_step_misses_a_rank(left, batch_size, world_size, offset):
    steps = deal(offset + left, batch_size, world_size, "uneven", offset=offset)
    assert joined(steps) == list(range(offset, offset + left))
    assert all(len(piece) == batch_size for _, _, pieces in steps[:-1] for piece in pieces)


@many
@given(lengths, sizes, sizes, tails, lengths)
def test_drop_last_gives_only_full_batches(left, batch_size, world_size, tail, offset):
    steps = deal(offset + left, batch_size, world_size, tail, True, offset)
    assert joined(steps) == list(range(offset, offset + left - left % (batch_size * world_size)))
    assert all(len(piece) == batch_size for _, _, pieces in steps for piece in pieces)


@many
@given(lengths, sizes, sizes, tails, st.booleans())
def test_steps_are_counted_and_found_without_walking(length, batch_size, world_size, tail, drop_last):
    assume(tail != "exact" or drop_last or possible(length, batch_size, world_size))
    steps = deal(length, batch_size, world_size, tail, drop_last)
    for rank in range(world_size):
        dealing = Dealing(batch_size, rank, world_size, tail, drop_last)
        assert dealing.steps(length) == sum(bool(pieces[rank]) for _, _, pieces in steps)
    for number, (offset, end, _) in enumerate(steps):
        assert (dealing.offset_of(number, length), dealing.step_at(offset)) == (offset, number)
        assert length - offset < dealing.lookahead or (end == dealing.advance(offset, None) and end < length)
    for number in range(len(steps), len(steps) + 3):
        past = dealing.offset_of(number, length)
        assert dealing.advance(past, length) == past


@many
@given(st.integers(1, 200), sizes, sizes, tails, sizes, sizes, tails, st.data())
def test_a_resume_on_other_hardware_gives_the_rest_once(length, size, ranks, tail, new_size, new_ranks, new_tail, data):
    assume(tail != "exact" or possible(length, size, ranks))
    steps = deal(length, size, ranks, tail)
    done = data.draw(st.integers(1, len(steps)))
    offset = steps[done - 1][1]
    assert deal(length, size, ranks, tail, offset=offset) == steps[done:]
    assume(new_tail != "exact" or possible(length - offset, new_size, new_ranks))
    both = joined(steps[:done]) + joined(deal(length, new_size, new_ranks, new_tail, offset=offset))
    assert [position for position in both if position < length] == list(range(length))
