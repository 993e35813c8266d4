import json
from collections import OrderedDict, defaultdict, namedtuple
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

from dataservice.transforms.collate import DefaultCollate, ICDARCollectFN
from dataservice_client.errors import CollateError
from dataservice_client.wire import BFLOAT16

# What torch 2.13's default_collate, or for `icdar-` cases DBNet's ICDARCollectFN, gives for each batch.
VECTORS = json.loads(Path(__file__).with_name("collate_vectors.json").read_text())
ONLY_WE_ACCEPT = {
    "pil-images": (2, 1, 2, 3),
    "array-reversed-view": (2, 3),
    "icdar-numpy-arrays": (2, 1, 2),
    "icdar-pil-images": (2, 1, 2, 3),
    "icdar-tensors-mixed-dtype": (2, 2),
}
ONLY_WE_REFUSE = {"dict-key-extra-later", "icdar-key-missing-later", "icdar-key-extra-later", "icdar-empty-batch"}


def revive(value):
    if isinstance(value, list):
        return [revive(item) for item in value]
    if not isinstance(value, dict):
        return value
    match value["t"], value.get("v"):
        case "ndarray" | "tensor", _:
            data = [complex(*pair) for pair in value["data"]] if "complex" in value["dtype"] else value["data"]
            array = np.array(data, value["dtype"]).reshape(value["shape"])
            return torch.from_numpy(array) if value["t"] == "tensor" else array
        case "numpy_scalar", v:
            return np.dtype(value["dtype"]).type(complex(*v) if isinstance(v, list) else v)
        case "pil_image", _:
            return Image.new(value["mode"], value["size"])
        case "bytes", v:
            return v.encode()
        case "complex", v:
            return complex(*v)
        case "tuple" | "set" as kind, v:
            return {"tuple": tuple, "set": set}[kind](revive(v))
        case kind, v:
            make = {"dict": dict, "ordered_dict": OrderedDict, "dataclass": SimpleNamespace}.get(kind)
            return (make or namedtuple("Point", v))(**{key: revive(item) for key, item in v.items()})


def described(value):
    """A comparable form in which tensors equal arrays, and plain tuples equal lists."""
    if isinstance(value, np.ndarray | torch.Tensor):
        array = np.asarray(value)
        return array.dtype, array.shape, array.tolist()
    if isinstance(value, dict):
        return type(value), [(key, described(item)) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return getattr(value, "_fields", None), [described(item) for item in value]
    return type(value), value


@pytest.mark.parametrize("name", VECTORS)
def test_collation_follows_the_original(name):
    case, collate = VECTORS[name], ICDARCollectFN() if name.startswith("icdar") else DefaultCollate()
    samples = revive(case["batch"])
    if name in ONLY_WE_ACCEPT:
        batch = collate(samples)
        assert (batch["img"] if isinstance(batch, dict) else batch).shape == ONLY_WE_ACCEPT[name]
    elif "raises" in case or name in ONLY_WE_REFUSE:
        with pytest.raises(CollateError):
            collate(samples)
    else:
        assert described(collate(samples)) == described(revive(case["out"]))


def test_tuples_stay_tuples_and_tensors_become_arrays():
    batch = DefaultCollate()([(torch.ones(2, requires_grad=True), [1, 2])] * 3)
    assert (type(batch), type(batch[0]), type(batch[1])) == (tuple, np.ndarray, list)


@pytest.mark.parametrize("size", [2, 50_000])
def test_bfloat16_tensors_keep_their_bits(size):
    batch = DefaultCollate()([torch.full([size], value, dtype=torch.bfloat16) for value in (1, -2)])
    assert batch.dtype == BFLOAT16
    assert batch.view(np.uint16)[:, -1].tolist() == [0x3F80, 0xC000]


@pytest.mark.parametrize("collate", [DefaultCollate(), ICDARCollectFN()])
@pytest.mark.parametrize("make", [np.zeros, torch.zeros])
def test_unequal_shapes_name_the_field_and_both_samples(collate, make):
    with pytest.raises(CollateError, match=r"'x'.*sample 40 .*\(2,\).*sample 7 .*\(3,\)") as caught:
        collate([{"x": make(size)} for size in (2, 2, 3)], indices=np.array([40, 41, 7]))
    assert json.loads(json.dumps(caught.value.details)) == {"field": "x", "samples": [40, 7]}


@pytest.mark.parametrize("kind", [dict, lambda **fields: defaultdict(int, fields)])
@pytest.mark.parametrize(("other", "message"), [({"a": 1, "b": 2}, "'1.b': sample 9"), ({"b": 2}, "'1.a': sample 5")])
def test_unequal_keys_name_the_nested_field_and_who_has_it(kind, other, message):
    with pytest.raises(CollateError, match=f"{message} has it and sample . does not"):
        DefaultCollate()([(0, kind(a=1)), (0, kind(**other))], indices=[5, 9])


def test_integers_that_no_dtype_holds_are_not_rounded():
    with pytest.raises(CollateError, match="no dtype holds both"):
        DefaultCollate()([np.uint64(2**63 + 1), np.int64(-1)])


def test_large_batches_that_are_kept_never_share_memory():
    collate = DefaultCollate()
    batches = [collate([np.full(100_000, value, np.uint8)] * 4)[1:] for value in range(20)]
    assert [np.unique(batch).tolist() for batch in batches] == [[value] for value in range(20)]
