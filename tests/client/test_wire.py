import json
from collections import OrderedDict

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from dataservice_client import CollateError, ProtocolError, frames, wire
from dataservice_client.buffers import Buffers
from tests.batches import digest

seeded = settings(derandomize=True, deadline=None, max_examples=150, database=None)
arrays = hnp.arrays(
    st.sampled_from([dtype for dtype in wire.CODES if dtype != wire.BFLOAT16]),
    hnp.array_shapes(min_dims=0, min_side=0, max_side=4),
)
exotic = hnp.arrays(st.sampled_from(["c16", "M8[ns]", "U3", "S2"]), hnp.array_shapes(max_side=3))
leaves = st.one_of(arrays, exotic, st.none(), st.integers(), st.floats(), st.text(max_size=4), st.binary(max_size=4))
trees = st.recursive(
    leaves,
    lambda inner: st.one_of(
        st.lists(inner, max_size=3),
        st.lists(inner, max_size=3).map(tuple),
        st.dictionaries(
            st.sampled_from(["a", "a.0", "", "__metadata__", "__indices__", "tensor", 0]), inner, max_size=3
        ),
        st.dictionaries(st.text(max_size=2), inner, max_size=2).map(OrderedDict),
    ),
    max_leaves=8,
)
INFO = {"epoch": 0, "step": 0, "offset": 0, "end": 1, "last": True}


def encode(batch, **options):
    return wire.join(*frames.lay_out(frames.Frame("batch", INFO, batch), **options))


def decode(data):
    return frames.parse(*wire.load(data)).batch


@seeded
@given(st.dictionaries(st.text("abc", min_size=1, max_size=3), arrays, max_size=4))
def test_we_and_the_safetensors_library_read_each_others_files(tensors):
    transposed = {name: array.T for name, array in tensors.items()}
    theirs = safetensors.numpy.load(wire.dump(transposed, {"note": "猫"}))
    assert digest(sorted(theirs.items())) == digest(sorted(transposed.items()))
    ours, _ = wire.load(safetensors.numpy.save(tensors))
    assert digest(sorted(ours.items())) == digest(sorted(tensors.items()))


@seeded
@given(trees)
def test_any_batch_comes_back_as_it_was(batch):
    data = encode(batch)
    safetensors.numpy.load(data)
    assert digest(decode(data)) == digest(batch)


@seeded
@given(trees, st.data())
def test_a_damaged_frame_is_a_protocol_error_or_still_a_frame(batch, data):
    damaged = bytearray(encode(batch))
    for _ in range(data.draw(st.integers(1, 3))):
        damaged[data.draw(st.integers(0, len(damaged) - 1))] = data.draw(st.sampled_from(b'09-."[]{}e\\\0\xff'))
    try:
        frame = frames.parse(*wire.load(damaged))
    except ProtocolError:
        return
    assert frame.kind == "batch"
    with pytest.raises(ProtocolError):
        wire.load(damaged[: data.draw(st.integers(0, len(damaged) - 1))])


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ({"dtype": "U8", "shape": [1 << 40], "data_offsets": [0, 1 << 40]}, "the limit is"),
        ({"dtype": "U8", "shape": [1 << 40], "data_offsets": [0, 8]}, "lies at"),
        ({"dtype": "U8", "shape": [-1, -1], "data_offsets": [0, 1]}, "bad shape"),
        ({"dtype": "O", "shape": [1], "data_offsets": [0, 8]}, "'O'"),
    ],
)
def test_sizes_are_checked_before_anything_is_allocated(entry, cause):
    with pytest.raises(ProtocolError, match=cause):
        wire.parse_header(json.dumps({"x": entry}).encode())
    with pytest.raises(ProtocolError, match="header of"):
        wire.header_size(b"HTTP/1.1")


def test_objects_are_neither_written_to_the_network_nor_read_from_it():
    with pytest.raises(CollateError, match="range at 'span'"):
        encode({"span": range(3)})
    with pytest.raises(ProtocolError):
        decode(encode({"span": range(3)}, objects=True))


def test_a_buffer_is_reused_only_after_its_last_view_has_gone():
    buffers = Buffers()
    first = buffers.take(1 << 20)
    address, view = first.ctypes.data, np.ndarray(8, np.uint8, first)[2:]
    del first
    second = buffers.take(1 << 20)
    assert second.ctypes.data != address
    del view
    assert buffers.take(1 << 20).ctypes.data == address
    assert address % 64 == 0
