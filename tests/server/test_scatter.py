import json
import math

import httpx
import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from dataservice_client import wire
from dataservice_client.errors import ConfigError, Unauthorized
from dataservice_client.scatter import slice_scatter
from tests.scatter_cases import CASES, LOSSY, REGION, array, expected, torch_form

BINARY = {"Content-Type": "application/x-safetensors"}
FILE = safetensors.numpy.save({"x": np.zeros((2, 3), "u1"), "value": np.ones(1, "u1")})


@pytest.fixture(scope="module")
def post(server):
    with httpx.Client(base_url=server.url, timeout=120) as client:

        def send(body, query="", headers=None):
            content = body if isinstance(body, bytes) else json.dumps(body)
            kind = BINARY if isinstance(body, bytes) else {"Content-Type": "application/json"}
            return client.post(f"/slice_scatter?{query}", content=content, headers=kind | (headers or {}))

        yield send


def result(reply):
    assert reply.status_code == 200, reply.text
    if reply.headers["content-type"] == "application/json":
        return array(**json.loads(reply.content, parse_constant=pytest.fail))
    return safetensors.numpy.load(reply.content)["out"]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_every_form_and_format_gives_numpys_result(post, case):
    region = {name: case[name] for name in REGION}
    x, value = array(**case["x"]), array(**case["value"])
    replies = [
        post({"x": case["x"], "value": case["value"], **region}),
        post(safetensors.numpy.save({"x": x, "value": value}, {name: json.dumps(region[name]) for name in region})),
    ]
    if one_axis := torch_form(case):
        query = "&".join(f"{name}={json.dumps(argument)}" for name, argument in one_axis.items())
        replies.append(post({"input": case["x"], "src": case["value"], **one_axis}))
        replies.append(post(safetensors.numpy.save({"input": x, "src": value}), query))
    for reply in replies:
        if expected(case) is None:
            assert (reply.status_code, reply.json()["error"]) == (422, "ConfigError")
            assert case["id"] not in LOSSY or "cannot hold" in reply.text
        else:
            np.testing.assert_array_equal(result(reply), expected(case), strict=True)


def test_large_integers_nan_and_infinities_survive_in_strict_json(post):
    assert post({"input": [2**53 + 1, 0], "src": -(2**63), "start": 1}).json()["data"] == [2**53 + 1, -(2**63)]
    assert post({"input": [2**64 - 1], "src": [], "end": 0}).json() == {
        "dtype": "uint64",
        "shape": [1],
        "data": [2**64 - 1],
    }
    reply = post(
        {"input": ["NaN", "Infinity", "-Infinity", 0, 0, 0], "src": [math.nan, math.inf, -math.inf], "start": 3}
    )
    assert reply.json()["data"] == ["NaN", "Infinity", "-Infinity"] * 2
    np.testing.assert_array_equal(result(reply), [math.nan, math.inf, -math.inf] * 2)


@pytest.mark.parametrize(
    "query",
    [
        "axes=0,1&starts=1,null&ends=2,3&strides=1,2",
        "axes=[0,1]&starts=[1,0]&ends=[null,null]&strides=[1,2]",
        "axes=0&axes=1&starts=1&starts=0&ends=2&ends=3&strides=1&strides=2",
    ],
)
def test_a_list_in_the_query_has_three_spellings(post, query):
    assert result(post(FILE, query)).tolist() == [[0, 0, 0], [1, 0, 1]]


@pytest.mark.parametrize(
    ("binary", "headers", "media_type"),
    [
        (True, {}, wire.MEDIA_TYPE),
        (True, {"Content-Type": "application/octet-stream"}, "application/octet-stream"),
        (True, {"Accept": "application/json"}, "application/json"),
        (True, {"Accept": f"application/json, {wire.MEDIA_TYPE}"}, wire.MEDIA_TYPE),
        (False, {"Content-Type": "application/x-www-form-urlencoded"}, "application/json"),
        (False, {"Accept": f"application/json;q=0.5, {wire.MEDIA_TYPE}"}, wire.MEDIA_TYPE),
    ],
)
def test_the_reply_follows_accept_or_else_the_request(post, binary, headers, media_type):
    reply = post(FILE if binary else {"x": [[0] * 3] * 2, "value": 1}, "dim=1&end=1", headers)
    assert reply.headers["content-type"] == media_type
    assert result(reply).tolist() == [[1, 0, 0], [1, 0, 0]]


def test_torchs_own_bfloat16_file_makes_the_trip(post):
    x, src = torch.randn(3, 4).bfloat16(), torch.randn(3, 2).bfloat16()
    file = safetensors.torch.save({"input": x, "src": src}, {"format": "pt", "dim": "1", "step": "2"})
    wanted = torch.slice_scatter(x, src, 1, step=2)
    assert torch.equal(safetensors.torch.load(post(file).content)["out"], wanted)
    assert post(file, headers={"Accept": "application/json"}).json()["data"] == wanted.flatten().tolist()


def test_large_arrays_give_the_same_results_and_errors_in_both_formats(post):
    x = np.random.default_rng(0).random((600, 500), np.float32)
    wanted = x.copy()
    wanted[:, ::-2] = 7
    file = safetensors.numpy.save({"input": x, "src": np.array(7)})
    body = {"input": {"dtype": "float32", "shape": x.shape, "data": x.ravel().tolist()}, "src": 7}
    for request in (file, body):
        for accepted in ("application/json", wire.MEDIA_TYPE):
            reply = post(request, "dim=1&step=-2", {"Accept": accepted})
            np.testing.assert_array_equal(result(reply), wanted, strict=True)
    refused = post(body, "dim=2")
    assert (refused.status_code, refused.json()["detail"]) == (422, "dim: axis 2 is out of range, as input has 2 axes")


def typed(shape, data=(), dtype="float32"):
    return {"input": {"dtype": dtype, "shape": shape, "data": data}, "src": 0}


@pytest.mark.parametrize(
    ("body", "query", "status", "cause"),
    [
        ([1], "", 422, "JSON object"),
        ({"x": [1], "value": 1}, "", 422, "axes, starts, ends, strides are required"),
        ({"input": [1], "src": 1, "dim": 0}, "dim=0", 422, "'dim' is given twice"),
        ({"input": [1], "src": 1, "step": True}, "", 422, "step: True is not an integer"),
        ({"input": [1, None], "src": 1}, "", 422, "input holds None"),
        ({"input": json.loads("[" * 40 + "]" * 40), "src": 1}, "", 413, "the limit is 32"),
        ({"input": json.loads("[" * 70 + "]" * 70), "src": 1}, "", 413, "JSON depth"),
        (typed([2], [1]), "", 422, "input.data must be a flat list of 2"),
        (typed([1], [300], "uint8"), "", 422, "input.data holds 300"),
        (typed([1], [1], "object"), "", 422, "input.dtype"),
        (typed([-1]), "", 422, "input.shape"),
        (typed([10**6, 10**6]), "", 413, "array size limit"),
        (typed([0, 10**30]), "", 413, "array size limit"),
        (wire.dump({"input": np.empty((0, 10**12)), "src": np.ones(1)}, {}), "", 413, "array size limit"),
        (wire.dump({}, {"dim": " " * 10**5}), "", 413, "safetensors header"),
        (FILE, "stop=1", 422, "unknown parameter 'stop'"),
        (FILE, "dim=one", 422, "dim must be"),
        (FILE[:-1], "dim=0", 400, "safetensors"),
        (b"", "", 400, "not a safetensors file"),
    ],
    ids=lambda part: part if isinstance(part, str) else "",
)
def test_a_bad_request_is_told_the_field_and_the_cause(post, body, query, status, cause):
    reply = post(body, query)
    assert reply.status_code == status and cause in reply.json()["detail"]


SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["NaN", "\ud800", 10**400])
ANYTHING = st.recursive(SCALARS | st.integers(-2, 2), lambda inner: st.lists(inner, max_size=2), max_leaves=4)
ARRAYS = ANYTHING | st.fixed_dictionaries(
    {
        "dtype": st.sampled_from(["bool", "uint64", "bfloat16", "float16", "complex64", "complex128", []]),
        "shape": st.sampled_from([[], [0], [1], [2], [1, 2]]) | ANYTHING,
        "data": st.lists(ANYTHING, max_size=2),
    }
)


@settings(max_examples=300, deadline=None, derandomize=True)
@given(
    st.fixed_dictionaries({"input": ARRAYS, "src": ARRAYS}, optional={"start": ANYTHING, "step": st.integers()}),
    st.sampled_from(["application/json", wire.MEDIA_TYPE]),
)
def test_no_request_is_a_server_error(post, body, accepted):
    assert post(body, headers={"Accept": accepted}).status_code in (200, 413, 422)


def test_the_documented_examples_work(server, post):
    operation = server.get("/openapi.json")["paths"]["/slice_scatter"]["post"]
    examples = operation["requestBody"]["content"]["application/json"]["examples"]
    shown = operation["responses"]["200"]["content"]["application/json"]["example"]
    assert post(examples["paddle"]["value"]).json() == shown
    assert post(examples["torch"]["value"]).json()["data"] == [0, 0, 1.5, "NaN"]


def test_the_client_takes_both_forms_and_any_array(server):
    x = np.arange(12, dtype=">i4").reshape(3, 4).T
    wanted = x.astype("i4")
    wanted[1::2] = -1
    np.testing.assert_array_equal(slice_scatter(server.url, x, -1, [0], [1], [None], [2]), wanted, strict=True)
    got = slice_scatter(server.url, input=torch.arange(12).reshape(3, 4).T, src=[-1], start=1, step=2)
    assert got.flags.writeable and np.array_equal(got, wanted)
    assert slice_scatter(server.url, 1.0, 2, [], [], [], []).tolist() == 2
    assert slice_scatter(server.url, np.zeros(2, "c16"), complex(0.1, math.inf), 0, 1).tolist() == [
        0,
        complex(0.1, math.inf),
    ]
    with pytest.raises(ConfigError, match="uint8 cannot hold"):
        slice_scatter(server.url, np.zeros(2, "u1"), 300)


def test_the_client_sends_its_token(serve):
    url = serve(token="secret", workers=1).url
    assert slice_scatter(url, [0, 0], 1, token="secret").tolist() == [1, 1]
    with pytest.raises(Unauthorized):
        slice_scatter(url, [0, 0], 1)
