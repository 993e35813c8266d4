import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from dataservice.ops import slice_scatter
from dataservice_client.errors import ConfigError
from tests.scatter_cases import CASES, LOSSY, REGION, array, expected, torch_form


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_each_form_gives_numpys_result_and_leaves_the_input_alone(case):
    x, value = array(**case["x"]), array(**case["value"])
    calls = [((x, value, *(case[name] for name in REGION)), {})]
    calls.append(((), {"x": x, "value": value, **{name: case[name] for name in REGION}}))
    if one_axis := torch_form(case):
        calls += [((x, value, *one_axis.values()), {}), ((), {"input": x, "src": value, **one_axis})]
    for positional, keywords in calls:
        if expected(case) is None:
            with pytest.raises(ConfigError, match=LOSSY.get(case["id"])):
                slice_scatter(*positional, **keywords)
        else:
            np.testing.assert_array_equal(slice_scatter(*positional, **keywords), expected(case), strict=True)
    np.testing.assert_array_equal(x, array(**case["x"]))


def test_torchs_defaults_and_tensors_work():
    x, src = torch.zeros(4, 3), torch.rand(2, 3)
    assert np.array_equal(slice_scatter(x, src, start=2), torch.slice_scatter(x, src, start=2))
    assert np.array_equal(slice_scatter(x, 7), np.full((4, 3), 7))
    assert np.array_equal(slice_scatter(x, [src[0], src[1]], np.array([0]), [np.int32(2)], [4], [1])[2:], src)


def test_bfloat16_rounds_as_in_torch():
    src = torch.cat([torch.randn(1000), torch.tensor([1.00390625, 1.01171875, math.inf, -0.0])])
    result = slice_scatter(torch.zeros(len(src), dtype=torch.bfloat16), src)
    assert np.array_equal(result.view(np.int16), src.bfloat16().view(torch.int16))
    assert np.array_equal(slice_scatter(torch.zeros(len(src)), src.bfloat16()), src.bfloat16().float())


@pytest.mark.filterwarnings("error")
@settings(max_examples=600, deadline=None, derandomize=True)
@given(
    arrays.arrays(st.sampled_from(list("?bBhHiIlLefd")), 1),
    st.sampled_from(list("?bBhHiIlLefdFD")).map(np.dtype),
)
def test_a_value_is_stored_exactly_or_refused_unless_it_is_a_float_among_floats(value, dtype):
    with np.errstate(all="ignore"):
        stored = value.astype(dtype)
    if value.dtype.kind == "f" and dtype.kind in "fc":
        fits = np.isinf(stored) == np.isinf(value)
    else:
        fits = stored.item() == value.item()  # Python compares integers with floats exactly.
    if fits:
        np.testing.assert_array_equal(slice_scatter(np.zeros(1, dtype), value), stored, strict=True)
    else:
        with pytest.raises(ConfigError, match=f"{dtype} cannot hold"):
            slice_scatter(np.zeros(1, dtype), value)


@pytest.mark.parametrize(
    ("dtype", "value"),
    [("i8", [2**53 + 1, 1.0]), ("u8", [2**64 - 1, 0]), ("f8", [10**20, 0.5]), ("i8", [-(2.0**63), True])],
)
def test_lists_keep_their_large_integers(dtype, value):
    assert slice_scatter(np.zeros(2, dtype), value).tolist() == value


@pytest.mark.parametrize(
    ("dtype", "value", "cause"),
    [
        ("i8", 2.0**63, "the range"),
        ("u8", 2**64, "the range"),
        ("i8", math.nan, "not an integer"),
        ("f8", 2**53 + 1, "would be rounded"),
        ("f8", [2**53 + 1, 0.5], "no dtype holds"),
        ("f8", 10**400, "too large"),
        ("f2", 1e5, "overflow"),
        ("c8", 1e300j, "overflow"),
        ("f8", [[1], 2], "ragged"),
        ("f8", ["1", 2], "not a number"),
        ("f8", np.array(["a"]), "not of numbers"),
    ],
)
def test_a_refusal_names_the_cause(dtype, value, cause):
    with pytest.raises(ConfigError, match=f"src.*{cause}"):
        slice_scatter(np.zeros(2, dtype), value)


@pytest.mark.parametrize(
    ("positional", "keywords", "cause"),
    [
        (([0], [1]), {"axes": [0], "dim": 0}, "use one form"),
        (([0], [1], [0]), {"step": 1}, "use one form"),
        (([0], [1], [0], [0]), {}, "ends, strides are required"),
        (([0], [1]), {"x": [0]}, "x is given twice"),
        ((), {"x": [0], "input": [0], "src": 1}, "input is given twice"),
        (([0], [1]), {"stop": 1}, "unknown argument 'stop'"),
        (([0], [1], 0, 0.5), {}, "start: 0.5 is not an integer"),
        (([0], [1], [0], 0, [1], [1]), {}, "starts must be a list"),
    ],
)
def test_wrong_arguments_are_named(positional, keywords, cause):
    with pytest.raises(ConfigError, match=cause):
        slice_scatter(*positional, **keywords)
