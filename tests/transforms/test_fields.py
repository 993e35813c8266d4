import pytest

from dataservice.hashing import Draws
from dataservice.transforms.fields import DropFields
from dataservice_client.errors import ConfigError


def test_named_fields_are_dropped_from_a_copy():
    sample = {"a": 1, "b": 2}
    assert DropFields(["b", "absent"])(sample, Draws(0)) == {"a": 1}
    assert sample == {"a": 1, "b": 2}


def test_a_sample_without_names_is_refused():
    with pytest.raises(ConfigError, match="named fields"):
        DropFields(["a"])((1, 2), Draws(0))
