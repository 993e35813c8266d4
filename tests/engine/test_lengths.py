from concurrent.futures import ThreadPoolExecutor

import pytest

from dataservice.config.context import progress
from dataservice.engine.lengths import sample_lengths
from dataservice.hashing import Draws
from dataservice.transforms.base import Transform
from dataservice_client.errors import ConfigError, SampleError
from tests.texts import Documents, problems, tokenize, write_tokenizer


class Halve(Transform):
    deterministic = True

    def __call__(self, sample, draws):
        return {name: value[: len(value) // 2] for name, value in sample.items()}


@pytest.mark.parametrize("order", ["T", "HT", "TH"])
def test_lengths_are_those_of_the_transformed_samples(context, order):
    named = {"T": tokenize(context, prompt="{question}", completion="{answer}"), "H": Halve()}
    first, *rest = transforms = [named[letter] for letter in order]
    samples = [first(sample, Draws(0)) for sample in problems(1100)]
    samples = [rest[0](sample, Draws(0)) for sample in samples] if rest else samples
    lengths = sample_lengths(Documents(problems(1100)), transforms, order, None, context)
    assert lengths.tolist() == [len(sample["input_ids"]) for sample in samples]


def test_any_field_can_be_measured(context):
    source = Documents([{"tokens": [1, 2], "text": "abc"}, {"tokens": [], "text": "a"}])
    assert sample_lengths(source, [], "", None, context).tolist() == [2, 0]
    assert sample_lengths(source, [], "", "text", context).tolist() == [3, 1]
    with pytest.raises(SampleError, match="did you mean 'text'"):
        sample_lengths(source, [], "", "txt", context)


def test_workers_that_ask_at_once_measure_once_with_progress(context, monkeypatch):
    heard = []
    monkeypatch.setattr(progress, "listener", lambda *report: heard.append(report))
    source = Documents([{"tokens": [0] * n} for n in range(300)])
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(lambda _: sample_lengths(source, [], "", None, context), range(4)))
    assert all(lengths.tolist() == list(range(300)) and not lengths.flags.writeable for lengths in results)
    assert source.reads == 300
    assert ("measuring lengths", 300, 300) in heard


def test_new_data_a_new_tokenizer_or_a_damaged_index_is_measured_again(context, tmp_path):
    def measure(text):
        return sample_lengths(Documents([{"text": text}]), [tokenize(context, tokenizer="own")], "", None, context)[0]

    write_tokenizer(tmp_path / "own")
    assert (measure("x"), measure("xx")) == (3, 4)
    write_tokenizer(tmp_path / "own", post_processor=None)
    assert measure("x") == 2
    for path in context.state_dir.rglob("*.index"):
        path.write_bytes(b"\x09" + path.read_bytes()[1:])
    assert measure("x") == 2


def test_a_bad_sample_is_named(context):
    source = Documents([{"text": "x"}] * 70 + [{"text": None}])
    with pytest.raises(SampleError, match=r"sample 70 \(line 71\).*null") as caught:
        sample_lengths(source, [tokenize(context)], "", None, context)
    assert (caught.value.index, caught.value.file) == (70, "line 71")


def test_a_random_transform_is_refused(context):
    with pytest.raises(ConfigError, match="at random"):
        sample_lengths(Documents([{"tokens": [1]}]), [Transform()], "", None, context)
