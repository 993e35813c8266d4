import json

import pytest

from dataservice.config.files import load
from dataservice_client.errors import ConfigError

PETS = """
datasets:
  pets: {type: ImageFolder, args: {root: ./pets}}
loaders:
  pets-train:
    dataset: pets
    batch_size: 64
    transforms:
      - {type: RandomResizedCrop, args: {size: 224}}
      - RandomHorizontalFlip
"""


def refusal(path, *overrides):
    with pytest.raises(ConfigError) as caught:
        load(path, overrides)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def test_no_argument_gives_the_demo():
    config = load(None).config
    assert config.datasets["demo"].type == "Demo"
    assert config.loaders["demo-train"].shuffle


def test_a_folder_becomes_a_dataset_and_a_cropping_loader(write, tmp_path):
    write("odd ${name}/cats/a.jpg", "x")
    config = load(tmp_path / "odd ${name}", ["loaders.images-224.batch_size=3"]).config
    assert config.datasets["images"].args == {"root": str(tmp_path / "odd ${name}")}
    loader = config.loaders["images-224"]
    assert [(one.type, one.args["size"]) for one in loader.transforms] == [("Resize", 256), ("CenterCrop", 224)]
    assert loader.batch_size == 3


def test_an_empty_folder_a_missing_file_and_another_format_are_refused(write, tmp_path):
    write("empty/cats/.DS_Store", "x")
    assert "holds no files" in refusal(tmp_path / "empty")
    assert "does not exist" in refusal(tmp_path / "absent.yaml")
    assert "is empty" in refusal(write("blank.yaml", "# Nothing yet."))
    assert "must end in .yaml" in refusal(write("config.toml", ""))


def test_paths_and_imports_start_at_the_config(write, tmp_path):
    loaded = load(path := write("conf/pets.yaml", PETS))
    assert (loaded.base, loaded.folders, loaded.files) == (tmp_path / "conf", (tmp_path / "conf",), (path,))
    assert loaded.config.loaders["pets-train"].transforms[1].type == "RandomHorizontalFlip"


def test_json_means_the_same_as_yaml(write):
    config = load(write("pets.yaml", PETS)).config
    assert load(write("pets.json", json.dumps(config.model_dump(), indent="\t"))).config == config
    assert "twice" in refusal(write("twice.json", '{"datasets": {}, "datasets": {}}'))
    assert "bad.json:2:" in refusal(write("bad.json", '{\n"datasets": }'))


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("\n", "  \r\n\r\n").encode(),
        lambda text: f"# 宠物\n---\n{text}".encode(),
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(write, saved):
    clean = load(path := write("pets.yaml", PETS)).config
    path.write_bytes(saved(PETS))
    assert load(path).config == clean


def test_text_stays_text(write):
    texts = ["007", "no", "on", "12:30", "2024-01-02", "0x1F", "1_2", "0001.5", "None"]
    text = (
        f"datasets:\n  2024: {{type: a.B, args: {{texts: [{', '.join(texts)}], rest: [7, 1e-3, -.5, 1_000, true, ~]}}}}"
    )
    config = load(write("a.yaml", text + "\nloaders: {x: {dataset: 2024, shuffle: yes}}")).config
    assert config.datasets["2024"].args == {"texts": texts, "rest": [7, 0.001, -0.5, 1000, True, None]}
    assert config.loaders["x"].shuffle is True


@pytest.mark.parametrize(
    ("old", "new", "line", "cause"),
    [
        ("batch_size", "batchsize", 6, "did you mean 'batch_size'"),
        ("64", "0", 6, "greater than or equal to 1"),
        ("64", "64\n    batch_size: 8", 7, "already given on line 6"),
        ("64", "${nowhere}", 6, "nowhere"),
        ("64", "${.batch_size}", 6, "ecursive"),
        ("64", "???", 6, "required"),
        ("64", "!!python/object/apply:os.getpid []", 6, "not allowed"),
        ("64", "!!int many", 6, "not a valid"),
        ("dataset: pets", "dataset: pest", 5, "did you mean 'pets'"),
        ("    dataset", "\tdataset", 5, "cannot start any token"),
        ("batch_size: ", "batch_size:\xa0", 7, "expected ':'"),
        ("loaders", "loader", 3, "did you mean 'loaders'"),
        ("ImageFolder", "ImageFoldr", 2, "did you mean 'ImageFolder'"),
        ("root", "roots", 2, "did you mean 'root'"),
        ("224", "-1", 8, "-1"),
        ("RandomHorizontalFlip", "RandomHorizontalFlop", 9, "did you mean 'RandomHorizontalFlip'"),
        ("./pets", "&loop [*loop]", 2, "may nest"),
    ],
)
def test_a_mistake_names_its_file_line_and_cause(write, old, new, line, cause):
    path = write("pets.yaml", PETS.replace(old, new))
    assert (message := refusal(path)).startswith(f"{path}:{line}: ")
    assert cause in message


def test_text_in_another_encoding_is_refused(write):
    path = write("pets.yaml", "")
    path.write_bytes(PETS.replace("./pets", "./bêtes").encode("cp1252"))
    assert "UTF-8" in refusal(path)


def test_a_file_inherits_mappings_and_replaces_lists(write):
    base = write("common/pets.yaml", PETS)
    loaded = load(write("big.yaml", "base: common/pets.yaml\nloaders: {pets-train: {transforms: [ToTensor]}}"))
    loader = loaded.config.loaders["pets-train"]
    assert (loader.batch_size, [one.type for one in loader.transforms]) == (64, ["ToTensor"])
    assert base in loaded.files


def test_another_type_does_not_inherit_arguments(write):
    write("pets.yaml", PETS)
    config = load(write("demo.yaml", "base: [pets.yaml]\ndatasets: {pets: {type: Demo}}")).config
    assert config.datasets["pets"].args == {}


def test_a_mistake_in_a_base_names_that_file(write):
    base = write("pets.yaml", PETS.replace("64", "many"))
    assert refusal(write("heir.yaml", "base: pets.yaml")).startswith(f"{base}:6:")


def test_a_missing_or_circular_base_is_refused(write):
    write("a.yaml", "base: b.yaml")
    assert "inherits from itself" in refusal(write("b.yaml", "base: a.yaml"))
    assert "there is no 'z.yaml'" in refusal(write("c.yaml", "base: z.yaml"))


def test_references_anchors_and_the_environment_are_resolved_after_overrides(write, monkeypatch):
    monkeypatch.setenv("PETS_HOME", "/data")
    text = """
    side: 224
    usual: &usual {dataset: pets, batch_size: 2}
    datasets:
      pets: {_target_: ImageFolder, root: "${oc.env:PETS_HOME}/pets"}
    loaders:
      a: {<<: *usual, batch_size: 4, transforms: [{type: Resize, args: {size: "${side}"}}]}
      b: *usual
    """
    config = load(write("a.yaml", text), ["side=96", "loaders.b.seed=${side}"]).config
    assert config.datasets["pets"].args == {"root": "/data/pets"}
    assert (config.loaders["a"].batch_size, config.loaders["a"].transforms[0].args) == (4, {"size": 96})
    assert (config.loaders["a"].seed, config.loaders["b"].seed) == (0, 96)


def test_a_composed_dataset_names_others_or_holds_them(write):
    text = "datasets:\n  a: Demo\n  b: {type: Concat, args: {datasets: [a, {type: Demo}]}}"
    assert load(write("a.yaml", text)).config.datasets["b"].args == {"datasets": ["a", {"type": "Demo"}]}
    assert "a.yaml:3: datasets.b.args.datasets.1.type" in refusal(write("a.yaml", text.replace("Demo}", "Dem}")))


def test_a_dataset_inside_a_loader_gets_a_name(write):
    path = write("a.yaml", "loaders: {x: {dataset: {type: Demo}}}")
    config = load(path, ["datasets.x-data.args.length=5", "loaders.x.dataset.args.size=16"]).config
    assert config.datasets[config.loaders["x"].dataset].args == {"size": 16, "length": 5}


def test_overrides_reach_into_lists_and_set_what_the_file_leaves_out(write):
    overrides = [
        "loaders.pets-train.transforms.0.args.size=[96,64]",
        "loaders.pets-train.transforms[-1].args.p=1e-1",
        "loaders.pets-train={shuffle:true, seed: 3}",
        "loaders.pets-train.sampler.type=RandomSampler",
        "datasets.pets.args.flat=true",
        "pools.default.workers=3",
        "+loaders.other.dataset=pets",
    ]
    config = load(write("pets.yaml", PETS), overrides).config
    loader = config.loaders["pets-train"]
    assert [one.args for one in loader.transforms] == [{"size": [96, 64]}, {"p": 0.1}]
    assert (loader.shuffle, loader.seed, loader.batch_size, loader.sampler.type) == (True, 3, 64, "RandomSampler")
    assert config.datasets["pets"].args == {"root": "./pets", "flat": True}
    assert (config.pools["default"].workers, config.loaders["other"].dataset) == (3, "pets")


@pytest.mark.parametrize(
    ("text", "value"),
    [
        *((text, text) for text in ["007", "yes", "None", "", "s3://a/b-{0..3}.tar", "a: b #c", "*.jpg", "a=b", "a,b"]),
        ("null", None),
        ("True", True),
        ('"5"', "5"),
        ("{a:1,b:[x, s3://y]}", {"a": 1, "b": ["x", "s3://y"]}),
        ("[${datasets.a.type}]", ["a.B"]),
    ],
)
def test_an_override_reads_its_value(write, text, value):
    path = write("a.yaml", "datasets: {a: {type: a.B, args: {x: 0}}}")
    assert load(path, [f"datasets.a.args.x={text}"]).config.datasets["a"].args["x"] == value


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("loaders.pets-train.batchsize=2", "did you mean 'batch_size'"),
        ("loaders.pets-train={shufle: true}", "did you mean 'shuffle'"),
        ("loaders.pet-train.batch_size=2", "did you mean"),
        ("loader.pets-train.seed=2", "did you mean 'loaders'"),
        ("pools.defualt.workers=2", "defualt"),
        ("pools.default.worker=2", "did you mean 'workers'"),
        ("datasets.pets.args.rot=x", "did you mean 'root'"),
        ("batch_size=2", "did you mean loaders.pets-train.batch_size"),
        ("loaders.pets-train.transforms.2.type=ToTensor", "a list of 2"),
        ("loaders.pets-train.batch_size.x=1", "has no part 'x'"),
        ("loaders.pets-train.batch_size=few", "valid integer"),
        ("loaders.pets-train.seed=[1", "expected"),
        ("loaders.pets-train.seed", "write dotted.key=value"),
    ],
)
def test_a_wrong_override_is_named(write, override, cause):
    assert (message := refusal(write("pets.yaml", PETS), override)).startswith(f"--set {override}")
    assert cause in message


def test_a_new_argument_of_a_users_class_must_be_in_its_signature(write):
    write("mine.py", "class Mine:\n    def __init__(self, split='train', **rest): ...")
    path = write("a.yaml", "datasets: {a: mine.Mine}")
    assert load(path, ["datasets.a.args.split=val", "+datasets.a.args.x=1"]).config.datasets["a"].args == {
        "split": "val",
        "x": 1,
    }
    assert "unknown key 'spilt'" in refusal(path, "datasets.a.args.spilt=val")


DBNET = """
name: DBNet
dataset:
  train:
    dataset: {type: ICDAR2015Dataset, args: {data_path: [''], img_mode: RGB}}
    loader: {batch_size: 2, shuffle: true, pin_memory: true, num_workers: 6, collate_fn: ''}
  validate:
    dataset: {type: ICDAR2015Dataset, args: {data_path: ['']}}
    loader: {batch_size: 1, collate_fn: ICDARCollectFN}
"""


def test_a_dbnet_config_starts_at_the_project_root_and_serves_two_loaders(write, tmp_path):
    write("config/base.yaml", DBNET)
    path = write("config/model.yaml", "base: ['config/base.yaml']\narch: {lr: '${unfinished}'}")
    overrides = [f"dataset.{name}.dataset.args.data_path=[{name}.txt]" for name in ("train", "validate")]
    loaded = load(path, [*overrides, "dataset.train.loader.drop_last=true", "loaders.train.seed=4"])
    train, validate = loaded.config.loaders["train"], loaded.config.loaders["validate"]
    assert loaded.base == tmp_path
    assert (train.tail, train.distributed, train.collate_fn, train.drop_last, train.seed) == (
        "pad",
        True,
        None,
        True,
        4,
    )
    assert (validate.distributed, validate.collate_fn.type) == (False, "ICDARCollectFN")
    assert loaded.config.datasets[train.dataset].args == {"data_path": ["train.txt"], "img_mode": "RGB"}
    assert list(load(path, overrides[:1]).config.loaders) == ["train"]


def test_the_project_root_can_be_moved(write, tmp_path):
    write("config/base.yaml", DBNET.replace("['']", "a.txt"))
    path = write("config/deep/model.yaml", "base: ['config/base.yaml']")
    assert load(path, [f"project_root={tmp_path}"]).base == tmp_path


def test_mistakes_in_a_dbnet_config_are_named_as_it_writes_them(write):
    path = write("config/base.yaml", DBNET)
    assert "no data_path is set" in refusal(path)
    assert "did you mean dataset.train.dataset.args.data_path" in refusal(path, "data_path=x")
    assert "did you mean 'data_path'" in refusal(path, "dataset.train.dataset.args.datapath=x")
    path = write("config/base.yaml", DBNET.replace("['']", "a.txt").replace("batch_size: 2", "batch_size: 0"))
    assert refusal(path).startswith(f"{path}:5:")
