import json
import os
import pickle
import sys
from dataclasses import replace

import numpy as np
import pytest
import tokenizers

from dataservice.hashing import Draws
from dataservice_client.errors import AccessDenied, ConfigError, DecodeError, LimitExceeded
from tests.texts import BOS, EOS, tokenize, write_tokenizer


def run(transform, sample):
    return {name: np.asarray(value).tolist() for name, value in transform(sample, Draws(0)).items()}


def test_plain_text_is_all_learned_and_ends_with_eos(context):
    result = tokenize(context)({"text": "xyz", "other": 1}, Draws(0))
    assert list(result) == ["input_ids", "labels"]
    for field in result.values():
        np.testing.assert_array_equal(field, np.array([BOS, *b"xyz", EOS], np.int64), strict=True)
    assert os.environ["TOKENIZERS_PARALLELISM"] == "false"


def test_the_prompt_is_not_learned(context):
    transform = tokenize(context, prompt="Q{{{q}}}\n", completion="{a.0.text}", keep=["id"])
    assert run(transform, {"q": 7, "a": [{"text": b"ok"}], "id": 5}) == {
        "id": 5,
        "input_ids": [BOS, *b"Q{7}\nok", EOS],
        "labels": [-100] * 6 + [*b"ok", EOS],
    }


def test_a_token_across_the_boundary_is_learned(context):
    result = run(tokenize(context, prompt="A: "), {"text": "18"})
    assert result["input_ids"] == run(tokenize(context), "A: 18")["input_ids"]
    assert result["labels"] == [-100, -100, -100, result["input_ids"][3], EOS]


@pytest.mark.parametrize(
    ("args", "ids"),
    [
        ({"eos": False}, [BOS, *b"xy"]),
        ({"eos": "<s>"}, [BOS, *b"xy", BOS]),
        ({"eos": 1}, [BOS, *b"xy", 1]),
        ({"completion": "{text}</s>"}, [BOS, *b"xy", EOS]),
        ({"add_special_tokens": False}, [*b"xy", EOS]),
        ({"max_length": 2, "prompt": "xxxx"}, [BOS, *b"x"]),
    ],
)
def test_options_shape_the_ids_and_their_counted_length(context, args, ids):
    transform = tokenize(context, **args)
    assert run(transform, {"text": "xy"})["input_ids"] == ids
    assert transform.lengths([{"text": "xy"}] * 100) == [len(ids)] * 100


def test_the_files_own_truncation_and_dropout_are_off(context, tmp_path):
    truncation = {"direction": "Right", "max_length": 3, "strategy": "LongestFirst", "stride": 0}
    noisy = tokenize(context, tokenizer=str(write_tokenizer(tmp_path / "noisy", truncation=truncation, dropout=0.9)))
    assert run(noisy, " the" * 50) == run(tokenize(context), " the" * 50)


def test_the_version_follows_the_tokenizers_content_and_not_its_place(context, tmp_path):
    write_tokenizer(tmp_path / "copy")
    assert tokenize(context, tokenizer="copy/tokenizer.json").version == tokenize(context).version
    write_tokenizer(tmp_path / "copy", post_processor=None)
    changed = tokenize(context, tokenizer="copy")
    assert changed.version != tokenize(context).version
    assert run(changed, "x")["input_ids"] == [*b"x", EOS]


def test_it_pickles_without_the_vocabulary(context):
    pickled = pickle.dumps(tokenize(context))
    assert len(pickled) < 1000
    assert run(pickle.loads(pickled), "x")["input_ids"] == [BOS, *b"x", EOS]


@pytest.mark.parametrize("template", ["{text.__class__}", "{text:>999999999}", "{text!r}", "{text[0]}", "{}", "{", "}"])
def test_a_template_can_only_name_fields(context, template):
    with pytest.raises(ConfigError, match="prompt"):
        tokenize(context, prompt=template)


@pytest.mark.parametrize(
    ("completion", "sample", "error", "cause"),
    [
        ("{text}", {"texts": "x"}, ConfigError, "did you mean 'texts'"),
        ("{text.upper}", {"text": "x"}, ConfigError, "a str has no 'upper'"),
        ("{text}", {"text": None}, DecodeError, "'text' is null"),
        ("{text}", {"text": b"\xff"}, DecodeError, "not UTF-8"),
        ("{text}", {"text": "\ud800"}, DecodeError, "cannot be tokenised"),
        pytest.param("{text}" * 10_000, {"text": "x" * 10**6}, LimitExceeded, "characters", id="huge"),
    ],
)
def test_a_sample_that_does_not_fit_the_template_is_explained(context, completion, sample, error, cause):
    with pytest.raises(error, match=cause):
        run(tokenize(context, completion=completion), sample)


def test_eos_is_never_guessed(context, tmp_path):
    (write_tokenizer(tmp_path / "bare") / "tokenizer_config.json").unlink()
    with pytest.raises(ConfigError, match="set eos"):
        tokenize(context, tokenizer="bare")
    for eos in ("<end>", 9999, -1):
        with pytest.raises(ConfigError, match="not in the tokenizer's vocabulary"):
            tokenize(context, tokenizer="bare", eos=eos)
    (tmp_path / "bare/config.json").write_text(json.dumps({"eos_token_id": EOS}))
    assert run(tokenize(context, tokenizer="bare"), "")["input_ids"] == [BOS, EOS]


@pytest.mark.parametrize("content", ["", "[]", "{}", '{"model": {"type": "Other"}}'])
def test_another_file_is_not_taken_for_a_tokenizer(context, tmp_path, content):
    (tmp_path / "other.json").write_text(content)
    with pytest.raises(ConfigError, match=r"not a tokenizer\.json"):
        tokenize(context, tokenizer="other.json")


def test_a_request_reads_only_under_the_data_roots_and_never_the_hub(context, tmp_path):
    write_tokenizer(tmp_path / "outside")
    root = write_tokenizer(tmp_path / "root")
    (root / "link").mkdir()
    (root / "link/tokenizer.json").symlink_to(tmp_path / "outside/tokenizer.json")
    request = replace(context, trusted=False, roots=(str(root),))
    assert run(tokenize(request, tokenizer="root"), "x")["input_ids"] == [BOS, *b"x", EOS]
    for name in ("outside", "root/link"):
        with pytest.raises(AccessDenied):
            tokenize(request, tokenizer=name)
    for name in ("someone/model", "root/model"):
        with pytest.raises((AccessDenied, ConfigError), match="only the server's config"):
            tokenize(request, tokenizer=name)


def test_a_missing_extra_gives_the_install_command(context, monkeypatch):
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    with pytest.raises(ConfigError, match=r"pip install 'dataservice\[text\]'"):
        tokenize(context)


def test_gsm8k_decodes_back_and_only_its_answers_are_learned(context, tmp_path, real_data):
    transform = tokenize(context, prompt="Question: {question}\nAnswer:", completion=" {answer}")
    decoder = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer/tokenizer.json"))
    decoder = decoder.compile() if hasattr(decoder, "compile") else decoder
    with next((real_data / "jsonl-gsm8k").rglob("*.jsonl")).open() as lines:
        records = [json.loads(line) for line in lines]
    assert len(records) == 1319
    for record, length in zip(records, transform.lengths(records), strict=True):
        result = run(transform, record)
        assert len(result["input_ids"]) == length and result["labels"][-1] == EOS
        assert decoder.decode(result["input_ids"]) == "Question: {question}\nAnswer: {answer}".format(**record)
        assert decoder.decode([label for label in result["labels"] if label != -100]) == f" {record['answer']}"
