import os
import pickle
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from dataservice.config import live
from dataservice.config.context import Bound
from dataservice.config.specs import Component, LoaderOptions, parse
from dataservice.sampling.schedule import Data, schedule
from dataservice.sources.base import Source
from dataservice_client.errors import ConfigError, LimitExceeded


def spec(type, **args):
    return {"type": type, "args": args}


def demo(length, size=8):
    return spec("Demo", length=length, size=size)


class Numbers:
    def __init__(self, count, start=0, labels=None):
        self.rows, self.labels = range(start, start + count), labels

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index]

    def collate_fn(self, samples):
        return sum(samples)


@pytest.fixture
def numbers():
    name = live.hold(Numbers)
    yield lambda count, **args: spec(name, count=count, **args)
    live.release(name)


@pytest.fixture
def build(context):
    """Open a dataset, and return it as a worker gets it."""

    def build(component, **named):
        datasets = {name: Bound(parse(Component, value), context) for name, value in named.items()}
        source = Source.build(Bound(parse(Component, component), replace(context, datasets=datasets)))
        return pickle.loads(pickle.dumps(source))

    return build


@pytest.fixture
def folder(tmp_path):
    def folder(name, classes):
        for number, label in enumerate(classes):
            (tmp_path / name / label).mkdir(parents=True, exist_ok=True)
            Image.new("RGB", (4, 4), (number, 0, 0)).save(tmp_path / name / label / f"{number}.png")
        return spec("ImageFolder", root=name)

    return folder


def test_concat_joins_specs_and_named_datasets_in_order(build, numbers):
    joined = build(spec("Concat", datasets=[numbers(2), numbers(0), "named"]), named=numbers(3, start=10))
    assert list(joined) == [0, 1, 10, 11, 12]
    assert (joined.runs_user_code, joined.deterministic, joined.defaults()["collate_fn"]([1, 2])) == (True, False, 3)


@pytest.mark.parametrize(
    "composed",
    [
        spec("Concat", datasets=[demo(7), demo(0), demo(13)]),
        spec("Subset", dataset=demo(30), indices=[29, 3, 3, 17, 0, 5, 8, 21]),
        spec("Split", dataset=spec("Concat", datasets=[demo(9), demo(5000)]), ratios=[99, 1], part="valid"),
        spec("Split", dataset=demo(40), ratios=[1, 1], part=0, stratify=True),
    ],
    ids=["Concat", "Subset", "Split", "stratified"],
)
def test_columns_labels_and_single_reads_agree(composed, build):
    source = build(composed)
    samples, indices = list(source), np.arange(len(source))[::-1]
    columns = source.read_columns(indices)
    assert np.array_equal(columns["image"], [samples[index]["image"] for index in indices])
    assert columns["label"].tolist()[::-1] == source.labels().tolist() == [sample["label"] for sample in samples]
    source.prefetch(indices)
    assert all(np.array_equal(again["image"], first["image"]) for again, first in zip(source, samples, strict=True))
    assert (source.classes[0], source.deterministic, source.labels("other")) == ("circle", True, None)


def test_unlike_datasets_fall_back_to_single_reads(build, numbers, folder):
    sizes = build(spec("Concat", datasets=[demo(2), demo(2, size=16)]))
    assert sizes.read_columns(np.array([0, 3])) is None
    assert sizes.read_columns(np.array([2, 3]))["image"].shape == (2, 16, 16, 3)
    kinds = build(spec("Concat", datasets=[folder("a", "xy"), numbers(2)]))
    assert kinds.index_columns(np.array([0])) is kinds.labels() is kinds.classes is None
    assert "collate_fn" not in kinds.defaults()


def test_folders_keep_their_index_columns_files_and_classes(build, folder):
    joined = build(spec("Concat", datasets=[folder("a", "xy"), folder("b", "xyy")]))
    assert joined.index_columns(np.array([4, 0, 2, 1]))["label"].tolist() == [1, 0, 0, 1]
    assert joined.locate(2).endswith("b/x/0.png")
    assert (joined.classes, joined.decodes) == (["x", "y"], True)


def test_a_childs_version_and_fingerprint_reach_the_whole(build, folder, tmp_path):
    composed = spec("Subset", dataset=spec("Concat", datasets=[demo(1), folder("a", "xy")]), indices=[1])
    before = build(composed)
    os.utime(tmp_path / "a/x/0.png", (1, 1))
    touched = build(composed)
    folder("a", "xyy")
    assert before.version != touched.version
    assert before.fingerprint == touched.fingerprint != build(composed).fingerprint


def test_every_other_selection_has_another_fingerprint_and_version(build):
    specs = [spec("Subset", dataset=demo(40), indices=indices) for indices in ([0, 1], [1, 0])]
    for args in ({}, {"part": 1}, {"seed": 1}, {"stratify": True}, {"shuffle": False}, {"ratios": [1, 3]}):
        specs.append(spec("Split", **{"dataset": demo(40), "ratios": [1, 1], "part": 0, **args}))
    sources = [build(each) for each in specs]
    assert len({one.fingerprint for one in sources}) == len({one.version for one in sources}) == len(specs)


def test_a_users_batched_read_is_used_within_one_dataset(build):
    class Batched(Numbers):
        def __getitems__(self, indices):
            return [(self[index], len(indices)) for index in indices]

    part = spec(name := live.hold(Batched), count=5)
    source = build(spec("Subset", dataset=spec("Concat", datasets=[part, part]), indices=[9, 6, 0]))
    assert source.read_together([0, 1]) == [(4, 2), (1, 2)]
    assert source.read_together([0, 2]) is None
    live.release(name)


def test_mix_brings_its_order(build, numbers):
    mix = build(spec("Mix", datasets=[numbers(2), numbers(9, start=10)], weights=[1, 3], num_samples=12))
    made = schedule(LoaderOptions(), None, None, Data(len(mix), sampler=mix.defaults()["sampler"]), 0, 1)
    assert [mix[index] for index in made.indices(0, np.arange(made.length))] == [
        10,
        0,
        11,
        12,
        13,
        1,
        14,
        15,
        16,
        0,
        17,
        18,
    ]


@pytest.mark.parametrize("count", [0, 1, 7, 103, 5000])
@pytest.mark.parametrize("stratify", [False, True])
def test_parts_are_disjoint_complete_and_stable(count, stratify, build, numbers):
    dataset = numbers(count, labels=[index % 3 for index in range(count)])

    def parts(seed):
        args = {"dataset": dataset, "ratios": [0.8, 0.1, 0.1], "seed": seed, "stratify": stratify}
        return [list(build(spec("Split", part=part, **args))) for part in ("train", "valid", "test")]

    train, valid, test = parts(0)
    assert sorted(train + valid + test) == list(range(count))
    assert len(valid) == len(test) == round(count / 10)
    assert parts(0) == [train, valid, test]
    assert count < 100 or set(parts(1)[1]) != set(valid)


def test_a_stratified_part_has_its_share_of_every_class(build, numbers):
    counts = np.array([900, 50, 30, 10, 7, 3])
    dataset = numbers(1000, labels=np.repeat(np.arange(6), counts).tolist())
    for part, share in enumerate([0.7, 0.2, 0.1]):
        labels = build(spec("Split", dataset=dataset, ratios=[7, 2, 1], part=part, stratify="label")).labels()
        assert (abs(np.bincount(labels, minlength=6) - share * counts) < 1).all()


def test_unshuffled_parts_are_ranges_and_a_ratio_of_zero_gets_nothing(build, numbers):
    parts = [list(build(spec("Split", dataset=numbers(3), ratios=[0, 1, 1], part=i, shuffle=False))) for i in range(3)]
    assert parts == [[], [0], [1, 2]]


@pytest.mark.parametrize("args", [{"dataset": demo(10**12)}, {"dataset": demo(100_000), "stratify": True}])
def test_a_large_split_has_a_small_pickle(args, build):
    source = build(spec("Split", ratios=[9, 1], part=0, **args))
    source.prefetch(np.arange(5000))
    assert source[len(source) - 1]["image"].shape == (8, 8, 3)
    assert len(pickle.dumps(source)) < 4000


@pytest.mark.parametrize(
    ("composed", "cause"),
    [
        (spec("Concat", datasets=[]), "at least 1"),
        (spec("Concat", datasets=["nowhere"]), "unknown dataset"),
        (spec("Concat", datasets=[spec("Mix", datasets=[demo(1)])]), "outermost"),
        (spec("Mix", datasets=[demo(1), demo(1)], weights=[1]), "1 weights for 2 datasets"),
        (spec("Mix", datasets=[demo(1), demo(1)], weights=[1, -1]), "weight 1 is -1"),
        (spec("Mix", datasets=[demo(1), demo(0)]), "dataset 1 is empty"),
        (spec("Subset", dataset=demo(3), indices=[3]), "index 3 is outside 0 to 2"),
        (spec("Split", dataset=demo(3), ratios=[0, 0], part=0), "above 0"),
        (spec("Split", dataset=demo(3), ratios=[8, 2], part="test"), "needs 3 ratios"),
        (spec("Split", dataset=demo(3), ratios=[1], part=0, stratify="colour"), "no column 'colour'"),
        (spec("Split", dataset=demo(3), ratios=[1], part=0, stratify=True, shuffle=False), "cannot be stratified"),
    ],
)
def test_a_bad_composition_is_refused(composed, cause, build):
    with pytest.raises(ConfigError, match=cause):
        build(composed)


def test_names_cannot_multiply_datasets_without_bound(build):
    with pytest.raises(LimitExceeded, match="number of datasets"):
        build(spec("Concat", datasets=["many"] * 33), many=spec("Concat", datasets=[demo(1)] * 33))
