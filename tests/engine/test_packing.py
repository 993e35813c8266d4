import json
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dataservice.config.specs import PackSpec
from dataservice.engine.packing import Packed, assign_rows
from dataservice.hashing import Draws
from dataservice.sources.tokens import Tokens
from dataservice_client.errors import ConfigError, DatasetChanged, SampleError
from tests.texts import Documents, problems, tokenize


def numbered(*lengths):
    return Documents([{"tokens": list(range(100 * n, 100 * n + length))} for n, length in enumerate(lengths, 1)])


def pack(context, source, *transforms, **spec):
    return Packed(source, transforms, "", PackSpec(**spec), context)


def unpack(packed, field="input_ids"):
    """Return the sequences that position_ids mark out, without the padding, whose id must be 0."""
    found = []
    for row in packed:
        cuts = np.flatnonzero(row["position_ids"] == 0)[1:]
        for ids, part in zip(np.split(row["input_ids"], cuts), np.split(row[field], cuts), strict=True):
            found += [part.tolist()] if ids.any() else []
    return sorted(found)


@settings(deadline=None, derandomize=True)
@given(st.integers(1, 40).flatmap(lambda room: st.tuples(st.just(room), st.lists(st.integers(1, room), min_size=1))))
def test_rows_are_filled_as_by_first_fit_decreasing(case):
    capacity, sizes = case
    filled = []
    for size in sorted(sizes, reverse=True):
        if (row := next((row for row in filled if sum(row) + size <= capacity), None)) is None:
            filled.append(row := [])
        row.append(size)
    sizes = np.array(sizes)
    rows = assign_rows(sizes, capacity)
    assert list(dict.fromkeys(rows.tolist())) == list(range(len(filled)))
    assert sorted(sorted(sizes[rows == row].tolist(), reverse=True) for row in range(len(filled))) == sorted(filled)


def test_the_plan_is_pinned_because_saved_states_count_its_rows():
    assert assign_rows(np.array([3, 5, 2, 5, 3, 8, 1, 2, 3]), 8).tolist() == [0, 0, 1, 2, 2, 3, 1, 1, 1]


def test_a_row_restarts_positions_and_learns_nothing_across_a_boundary(context):
    (row,) = pack(context, numbered(3, 0, 2), length=8, pad_id=9)
    assert all(field.dtype == np.int64 for field in row.values())
    assert {name: field.tolist() for name, field in row.items()} == {
        "input_ids": [100, 101, 102, 300, 301, 9, 9, 9],
        "labels": [-100, 101, 102, -100, 301, -100, -100, -100],
        "position_ids": [0, 1, 2, 0, 1, 0, 1, 2],
    }


@pytest.mark.parametrize(
    ("rule", "sequences"),
    [
        ("truncate", [[100], [200, 201, 202]]),
        ("split", [[100], [200, 201, 202], [203, 204, 205], [206]]),
        ("drop", [[100]]),
    ],
)
def test_overlong_documents_follow_the_rule(context, rule, sequences):
    assert unpack(pack(context, numbered(1, 7), length=3, overlong=rule)) == sequences


def test_an_overlong_document_is_an_error_by_default(context):
    with pytest.raises(ConfigError, match=r"sample 1 \(line 2\) has 7 tokens.*pack.overlong"):
        pack(context, numbered(1, 7), length=3)
    with pytest.raises(ConfigError, match="nothing is left"):
        pack(context, numbered(0, 7), length=3, overlong="drop")


@pytest.mark.parametrize("rule", ["split", "truncate"])
def test_a_very_long_text_is_not_tokenised_again_for_each_row(context, rule):
    transform = tokenize(context, prompt="{question}", completion="{answer}")
    source = Documents(problems(9))
    packed = pack(context, source, transform, length=5, overlong=rule)
    samples, source.reads = [transform(sample, Draws(0)) for sample in problems(9)], 0
    pieces = [
        {name: field[start : start + 5].tolist() for name, field in sample.items()}
        for sample in samples
        for start in range(0, len(sample["labels"]) if rule == "split" else 1, 5)
    ]
    assert unpack(packed) == sorted(piece["input_ids"] for piece in pieces)
    assert unpack(packed, "labels") == sorted([-100, *piece["labels"][1:]] for piece in pieces)
    assert source.reads == 0


def test_the_plan_is_saved_and_travels_by_name(context):
    first, source = pack(context, numbered(*range(20)), length=32), numbered(*range(20))
    again = pickle.loads(pickle.dumps(pack(context, source, length=32)))
    assert source.reads == 0
    assert (again.fingerprint, unpack(again)) == (first.fingerprint, unpack(first))


def test_the_fingerprint_covers_the_source_the_transforms_and_the_spec(context):
    variants = [
        pack(context, numbered(2, 3), length=8),
        pack(context, numbered(3, 2), length=8),
        pack(context, numbered(2, 3), length=9),
        pack(context, numbered(2, 3), length=8, pad_id=1),
        Packed(numbered(2, 3), [], "other transforms", PackSpec(length=8), context),
    ]
    assert len({packed.fingerprint for packed in variants}) == len({packed.version for packed in variants}) == 5


def test_the_fingerprint_sees_new_lengths_that_the_sources_own_does_not(context):
    before, after = numbered(2, 3), numbered(3, 2)
    after.fingerprint = before.fingerprint
    assert pack(context, before, length=4).fingerprint != pack(context, after, length=4).fingerprint


def test_documents_that_cannot_be_packed_are_named(context):
    with pytest.raises(SampleError, match=r"sample 0.*add the transform Tokenize"):
        pack(context, Documents([{"text": "x"}]), length=8)
    with pytest.raises(SampleError, match=r"sample 0.*2 tokens but 1 labels"):
        pack(context, Documents([{"tokens": [1, 2], "labels": [1]}]), length=8)[0]
    with pytest.raises(SampleError, match=r"sample 0.*integers"):
        pack(context, Documents([{"tokens": [0.5]}]), length=8)[0]
    packed = pack(context, source := numbered(3), length=8)
    source.samples[0]["tokens"].pop()
    with pytest.raises(DatasetChanged, match="has 2 tokens, but had 3"):
        packed[0]


def test_gsm8k_packs_every_problem_once_with_little_padding(context, real_data):
    with next((real_data / "jsonl-gsm8k").rglob("*.jsonl")).open() as lines:
        records = [json.loads(line) for line in lines]
    transform = tokenize(context, prompt="{question}\n", completion="{answer}")
    packed = pack(context, Documents(records), transform, length=4096)
    samples = [transform(record, Draws(0)) for record in records]
    for field in ("input_ids", "labels"):
        assert unpack(packed, field) == sorted(sample[field].tolist() for sample in samples)
    assert sum(len(sample["labels"]) for sample in samples) > 0.98 * 4096 * len(packed)


def test_megatron_documents_pack_with_no_transform(context, real_data):
    source = Tokens(str(next((real_data / "megatron").rglob("*.bin"))), context=context)
    packed = pack(context, source, length=2048, overlong="split")
    documents = [sample["tokens"].tolist() for sample in source]
    pieces = [tokens[start : start + 2048] for tokens in documents for start in range(0, len(tokens), 2048)]
    assert unpack(packed) == sorted(pieces)
    assert 2048 * len(packed) < 1.02 * sum(map(len, documents))
