"""JAX and Paddle, each in a process of its own, which has imported no other framework."""

from tests.processes import run, write_script

COMMON = """
    import numpy as np
    import pytest
    import dataservice
    from dataservice_client import ConfigError
    from dataservice_client.frameworks import delivery
    from dataservice_client.wire import BFLOAT16

    def check_batches(tensor_type):
        def load(**options):
            finish = [{"type": "ToTensor"}]
            return list(dataservice.DataLoader({"type": "Demo"}, 32, sampler=range(480), transforms=finish, **options))

        # All are kept, so a buffer that was reused under a tensor would show.
        for ours, expected in zip(load(num_workers=1), load(framework="numpy"), strict=True):
            for name in ("image", "label"):
                assert isinstance(ours[name], tensor_type)
                np.testing.assert_array_equal(np.asarray(ours[name]), expected[name])

    halves = (np.array([1.5, -2], np.float32).view(np.uint32) >> 16).astype(np.uint16).view(BFLOAT16)
"""
JAX = """
    import jax

    check_batches(jax.Array)
    to_jax = delivery("jax", "cpu")
    array = to_jax.buffers.array((64, 1024), np.float32)
    assert to_jax.prepare(array, []).unsafe_buffer_pointer() == array.ctypes.data
    assert to_jax.prepare(halves, []).tolist() == [1.5, -2]
    with pytest.raises(ConfigError, match="JAX_ENABLE_X64"):
        to_jax.prepare(np.array([1, 1 << 40]), [])
    with pytest.raises(ConfigError, match="cannot use device"):
        delivery("jax", "abacus")
    print("passed")
"""
PADDLE = """
    import paddle

    check_batches(paddle.Tensor)
    to_paddle = delivery("paddle", None)
    array = to_paddle.buffers.array((64, 1024), np.float32)
    assert to_paddle.prepare(array, []).data_ptr() == array.ctypes.data
    assert to_paddle.prepare(halves, []).astype("float32").tolist() == [1.5, -2]
    for values in (np.array([50000], np.uint16), np.array([True]), np.array(2.5), np.zeros((0, 4), np.float16)):
        assert to_paddle.prepare(values, []).tolist() == values.tolist()
    print("passed")
"""


def test_jax_gets_its_own_arrays_without_a_copy(tmp_path):
    assert run(write_script(tmp_path, COMMON + JAX)).endswith("passed\n")


def test_paddle_gets_its_own_tensors_without_a_copy(tmp_path):
    assert run(write_script(tmp_path, COMMON + PADDLE)).endswith("passed\n")
