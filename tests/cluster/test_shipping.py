import json

import pytest

from dataservice.cluster import shipping
from dataservice.config import files


def write(folder, texts):
    for name, text in texts.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def shipped(loaded, tmp_path):
    shipping.pack(loaded, tmp_path / "packed")
    return shipping.unpack(tmp_path / "packed", tmp_path / "there", loaded.folders)


@pytest.mark.parametrize("name", ["mine", r"odd \${name}"])
def test_a_shipped_config_means_what_it_meant_at_home(tmp_path, name):
    config = {
        "components": {"Mine": {"type": "src.package.data.Mine"}},
        "datasets": {"one": {"type": "Mine", "args": {"name": name, "root": "./data"}}},
        "loaders": {"train": {"dataset": "one", "batch_size": None, "transforms": [{"type": "ToTensor"}]}},
        "pools": {"default": {"deadline": 5}},
    }
    write(tmp_path / "home", {"config.json": json.dumps(config), "src/package/data.py": "class Mine: ..."})
    here = files.load(tmp_path / "home/config.json", ["loaders.train.seed=3"])
    there = files.load(shipped(here, tmp_path))
    assert there.config == here.config
    assert there.base == here.base


def test_modules_are_packed_and_other_files_are_found_in_place(tmp_path):
    modules = {"mine.py": "", "src/package/data.py": ""}
    others = {"config.yaml": "datasets: {demo: {type: Demo}}", "src/package/words.txt": "one two", "data/a/0.jpg": ""}
    write(tmp_path / "home", {**modules, **others, "env/pyvenv.cfg": "", "env/site.py": "", ".git/hook.py": ""})
    (tmp_path / "home/src/again").symlink_to(tmp_path / "home")
    there = shipped(files.load(tmp_path / "home/config.yaml"), tmp_path).parent
    packed = {str(path.relative_to(tmp_path / "packed")) for path in (tmp_path / "packed").rglob("*.*")}
    assert packed == {*modules, shipping.CONFIG}
    assert (there / "src/package/words.txt").read_text() == "one two"
