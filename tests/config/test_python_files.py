import json

import pytest

from dataservice.config.code import Code
from dataservice.config.context import Bound, Context
from dataservice.config.files import load
from dataservice.config.registry import create
from dataservice_client.errors import ConfigError

COMMON = """
from omegaconf import OmegaConf
from dataservice.config.lazy import LazyCall
from dataservice.sources.demo import Demo

dataloader = OmegaConf.create()
dataloader.train = LazyCall("libai.data.build_image_train_loader")(dataset=[LazyCall(Demo)(length=10)], num_workers=4)
dataloader.test = [
    LazyCall("libai.data.build_image_test_loader")(dataset=LazyCall(Demo)(length="${dataloader.train.dataset.0.length}"))
]
"""
OWN = """
from dataclasses import dataclass
from pathlib import Path
from dataservice.config.lazy import LazyCall

@dataclass
class Squares:
    root: Path
    then: object = None

class Double:
    def __call__(self, x):
        return 2 * x

datasets = {"squares": LazyCall(Squares)(root=Path("a"), then=lambda x: x + 1)}
loaders = {"x": {"dataset": "squares", "transforms": [LazyCall(Double)(), abs]}}
"""


def made(loaded, kind, component, tmp_path):
    return create(kind, Bound(component, Context(tmp_path, code=Code(tuple(map(str, loaded.folders))))))


def test_a_config_imports_and_modifies_another(write):
    common = write("common/data.py", COMMON)
    text = """
    from ..common.data import dataloader
    dataloader.train.dataset[0].length = 20
    train = dict(train_micro_batch_size=8, test_micro_batch_size=2, seed=5, output="???")
    """
    loaded = load(path := write("runs/big-run.py", text), ["dataloader.train.dataset.0.size=16"])
    train, test = loaded.config.loaders["train"], loaded.config.loaders["test-0"]
    assert (train.batch_size, train.seed, train.sampler.type, test.batch_size) == (8, 5, "CyclicSampler", 2)
    assert loaded.config.datasets[train.dataset].model_dump() == {"type": "Demo", "args": {"length": 20, "size": 16}}
    assert loaded.config.datasets[test.dataset].args == {"length": 20}
    assert set(loaded.files) == {path, common}


def test_loading_again_sees_an_edit_of_an_imported_file(write):
    path = write("run.py", "from .data import datasets")
    for length in (1, 2):
        write("data.py", f"datasets = {{'a': {{'type': 'Demo', 'args': {{'length': {length}}}}}}}")
        assert load(path).config.datasets["a"].args == {"length": length}


@pytest.mark.parametrize(
    ("name", "head", "named"),
    [("own.py", "", True), ("own.py", "from .other import x", False), ("json.py", "", False), ("a-b.py", "", False)],
)
def test_what_a_config_defines_is_named_if_workers_can_import_it_and_else_held(write, tmp_path, name, head, named):
    write("other.py", "x = 1")
    loaded = load(write(name, head + OWN))
    assert json.loads(json.dumps(loaded.config.model_dump())) == loaded.config.model_dump()
    assert (loaded.config.datasets["squares"].type == "own.py:Squares") == named
    squares = made(loaded, "dataset", loaded.config.datasets["squares"], tmp_path)
    assert (squares.root.name, squares.then(1)) == ("a", 2)
    double, absolute = (made(loaded, "transform", one, tmp_path) for one in loaded.config.loaders["x"].transforms)
    assert absolute(double(-2)) == 4


def test_the_three_way_builder_is_served_as_three_loaders(write):
    text = """
    dataloader:
      train:
        _target_: dataservice.build_train_valid_test_loader
        dataset: [{type: Demo}, {_target_: Demo, length: 30}]
        splits: [8, 1, 1]
        weights: [3, 1]
        batch_size: 4
      test: {_target_: dataservice.build_image_test_loader, dataset: {type: Demo}}
    """
    config = load(write("a.yaml", text), ["loaders.valid.batch_size=2"]).config
    assert {name: (config.datasets[one.dataset].type, one.batch_size) for name, one in config.loaders.items()} == {
        "train": ("Mix", 4),
        "valid": ("Concat", 2),
        "test": ("Concat", 4),
        "test-0": ("Demo", 1),
    }


def test_timms_mixup_becomes_a_batch_transform(write):
    text = """
    dataloader:
      train:
        _target_: libai.data.build_image_train_loader
        dataset: {type: Demo}
        sampler: {_target_: libai.data.samplers.CyclicSampler, shuffle: false}
        consumed_samples: 6
        mixup_func: {_target_: flowvision.data.Mixup, num_classes: 10}
    """
    loader = load(write("a.yaml", text)).config.loaders["train"]
    assert [one.model_dump() for one in loader.batch_transforms] == [{"type": "Mixup", "args": {"num_classes": 10}}]
    assert loader.sampler.model_dump() == {"type": "CyclicSampler", "args": {"shuffle": False, "consumed_samples": 6}}


@pytest.mark.parametrize(
    ("text", "line", "cause"),
    [
        ("x = 1\ny = (", 2, "never closed"),
        ("x = 1\n\nimport absent_module", 3, "ModuleNotFoundError"),
        ("raise SystemExit(3)", 1, "SystemExit"),
        (
            "datasets = {'a': 'Demo'}\nloaders = {'x': dict(\n  dataset='a',\n  shufle=True)}",
            4,
            "did you mean 'shuffle'",
        ),
        ("\ndataloader = {'train': {'_target_': print}}", 1, "not a builder"),
        ("dataloader = {'train': {'_target_': 'build_image_train_loader', 'datasets': []}}", 1, "mean 'dataset'"),
    ],
)
def test_a_mistake_names_its_line(write, text, line, cause):
    path = write("run.py", text)
    with pytest.raises(ConfigError, match=f"^{path}:{line}: .*{cause}.*$"):
        load(path)


def test_a_file_that_defines_nothing_to_serve_is_refused(write):
    with pytest.raises(ConfigError, match="defines no"):
        load(write("run.py", "model = {'depth': 3}"))


@pytest.mark.parametrize("override", ["dataloader.train.batchsize=2", "dataloader.trian.seed=1", "train.sed=1"])
def test_a_typo_in_an_override_is_refused(write, override):
    path = write("run.py", COMMON + "train = {'seed': 1}")
    with pytest.raises(ConfigError, match="did you mean"):
        load(path, [override])
