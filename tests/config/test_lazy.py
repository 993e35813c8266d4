from dataclasses import dataclass
from fractions import Fraction

import pytest
from PIL import Image

from dataservice.config.lazy import LazyCall, instantiate
from dataservice.sampling.samplers import SubsetSampler
from dataservice.sources.image_folder import ImageFolder
from dataservice_client.errors import ConfigError


@dataclass
class Pair:
    left: object
    right: object = None


def test_a_lazy_call_runs_nothing_and_can_be_edited():
    call = LazyCall(Pair)(left=[LazyCall(Fraction)(numerator=1, denominator=0)], right="${.left.0.numerator}")
    call.left[0].denominator = 4
    call["left"][0].numerator = 3
    assert instantiate(call) == Pair([Fraction(3, 4)], 3)


def test_calls_inside_plain_mappings_and_by_name_are_made():
    config = {"a": {"b": [{"_target_": "fractions.Fraction", "numerator": 2}]}, "c": {"type": "cat"}}
    assert instantiate(config) == {"a": {"b": [Fraction(2)]}, "c": {"type": "cat"}}


def test_arguments_keep_their_identity_and_can_be_left_unmade():
    pair = Pair(1)
    assert instantiate(LazyCall(Pair)(left=pair)).left is pair
    assert instantiate(LazyCall(Pair)(left=LazyCall(int)(), _recursive_=False)).left == {"_target_": int}


def test_built_in_types_become_real_objects(tmp_path):
    (tmp_path / "pets/cats").mkdir(parents=True)
    Image.new("RGB", (5, 4)).save(tmp_path / "pets/cats/a.png")
    pets = instantiate(LazyCall("Concat")(datasets=[LazyCall(ImageFolder)(root="pets")] * 2), base=tmp_path)
    assert (len(pets), pets[1]["image"].shape) == (2, (4, 5, 3))
    assert list(instantiate(LazyCall(SubsetSampler)(indices=[3, 1]))) == [3, 1]


def test_wrong_calls_are_refused():
    with pytest.raises(TypeError):
        LazyCall(3)
    with pytest.raises(TypeError):
        LazyCall(Pair)(1)
    with pytest.raises(ConfigError, match="cannot call Pair: TypeError"):
        instantiate(LazyCall(Pair)(middle=1))
    with pytest.raises(ConfigError, match="left: Missing"):
        instantiate(LazyCall(Pair)(left="???"))
