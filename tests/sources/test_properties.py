"""Seeded property tests of the file parsers."""

import contextlib
import csv
import io
import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from dataservice.sources.list_lines import split_line
from dataservice_client.errors import ConfigError, DecodeError, LimitExceeded
from tests.sources.making import TYPES, at, build, formats, rows, write

seeded = settings(
    max_examples=40, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
texts = st.text(st.characters(codec="utf-8", exclude_characters="\0\r\ufeff") | st.sampled_from(' ,;"\n\t'), max_size=8)
splices = st.tuples(
    st.integers(0, 200) | st.integers(0, 5000) | st.integers(-200, -1),
    st.sampled_from([0, 1, 1, 4, 10_000]),
    st.binary(max_size=4) | st.sampled_from([b"\xff" * 4, b'"', b"\n", b"\t", b",", b"-", b"9" * 30, b"[" * 500]),
)


@pytest.mark.parametrize("kind", [kind for kind in TYPES if kind != "ImageFolder"])
@seeded
@given(st.integers(0, 1), st.lists(splices, min_size=1, max_size=3))
def test_a_damaged_file_is_read_or_refused_with_a_clear_error(context, tmp_path, kind, which, changes):
    files, args = formats()[kind]
    names = [name for name in files if not name.endswith(".png")]
    name = names[which % len(names)]
    data = bytearray(files[name].encode() if isinstance(files[name], str) else files[name])
    for place, length, new in changes:
        start = place % (len(data) + 1)
        data[start : start + length] = new
    write(tmp_path, {**files, name: bytes(data)})
    with contextlib.suppress(ConfigError, DecodeError, LimitExceeded):
        source = build(context, kind, **at(tmp_path, args))
        assert len(rows(source)) == len(source)


@seeded
@given(st.lists(st.tuples(texts, st.integers(-(10**17), 10**17)), min_size=1, max_size=5), st.sampled_from(",;\t|"))
def test_a_table_comes_back_as_it_was_written(context, tmp_path, table, delimiter):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, quoting=csv.QUOTE_NONNUMERIC).writerows([("a", "n"), *table])
    write(tmp_path, {"t.csv": text.getvalue()})
    assert rows(build(context, "Csv", path="t.csv", types={"a": "text"})) == [{"a": a, "n": n} for a, n in table]


@seeded
@given(st.lists(st.dictionaries(texts, texts | st.integers() | st.none() | st.floats(allow_nan=False)), min_size=1))
def test_json_lines_come_back_as_they_were_written(context, tmp_path, records):
    write(tmp_path, {"r.jsonl": "\n".join(json.dumps(record, ensure_ascii=False) for record in records)})
    assert rows(build(context, "Jsonl", path="r.jsonl")) == records


@seeded
@given(st.text("ab 猫(),;./", max_size=12), st.sampled_from(["\t", " ", ",", ";", ", "]), st.integers(-1, 10**6))
def test_a_list_line_splits_where_its_path_ends(stem, separator, label):
    assert split_line(f"x{stem}.jpg{separator}{label}") == (f"x{stem}.jpg", str(label))
