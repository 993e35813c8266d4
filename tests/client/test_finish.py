from collections import namedtuple

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from dataservice_client.errors import ConfigError, DataServiceError, ProtocolError
from dataservice_client.finish import finish
from dataservice_client.finish_noise import noise

MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
TO_FLOAT, NORMALIZE = {"op": "to_float"}, {"op": "normalize", "mean": MEAN, "std": STD}
# Blocks of many rows, of a few, and of one.
SHAPES = [(1, 3, 8, 9), (7, 3, 8, 9), (11, 3, 170, 180), (4, 3, 340, 330)]


def pixels(shape):
    images = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    images.flags.writeable = False
    return images


def boxes(count):
    return np.array([[row % 3, 1, 4 + row % 2, 6 - row % 4] for row in range(count)], np.int32)


def erase(count, value="random"):
    return {"op": "erase", "value": value, "boxes": boxes(count), "keys": np.arange(count, dtype=np.uint64)}


def mix(count, kind="each"):
    rows = np.arange(count)
    blend = {"each": np.where(rows % 3, rows / count, 0), "blend": np.full(count, 0.3), "cut": rows * 0.0}[kind]
    cut = (boxes(count) if kind == "each" else boxes(1)) * (blend == 0)[:, None]
    own = np.linspace(0.1, 0.9, count, dtype=np.float32)
    return {
        "op": "mix",
        "blend": blend.astype("f4"),
        "own": own,
        "boxes": cut,
        "num_classes": 12,
        "label_smoothing": 0.1,
    }


def test_to_float_divides_uint8_by_255_and_leaves_other_dtypes():
    images = pixels(SHAPES[1])
    assert np.array_equal(finish(images, [TO_FLOAT]), images.astype(np.float32) / 255)
    assert np.array_equal(finish(images.astype(np.int16), [TO_FLOAT]), images)


@pytest.mark.parametrize("shape", SHAPES)
def test_normalized_images_come_from_the_allocator(shape):
    images, memory = pixels(shape), np.full(shape, np.nan, np.float32)
    batch = finish({"image": images, "id": "kept"}, [TO_FLOAT, NORMALIZE], lambda *_: memory)
    assert batch["image"] is memory and batch["id"] == "kept"
    expected = (images / 255 - np.reshape(MEAN, (3, 1, 1))) / np.reshape(STD, (3, 1, 1))
    np.testing.assert_allclose(memory, expected, atol=1e-6)


@pytest.mark.parametrize("shape", SHAPES)
def test_a_row_is_the_same_alone_as_in_its_batch(shape):
    images, step = pixels(shape), erase(shape[0])
    whole = finish(images, [TO_FLOAT, NORMALIZE, step])
    for row in range(shape[0]):
        own = {**step, "boxes": step["boxes"][row : row + 1], "keys": step["keys"][row : row + 1]}
        assert finish(images[row : row + 1], [TO_FLOAT, NORMALIZE, own]).tobytes() == whole[row].tobytes()


@pytest.mark.parametrize("shape", SHAPES)
def test_steps_give_the_same_bytes_together_as_in_turn(shape):
    batch, first, then = (pixels(shape), np.arange(shape[0])), [TO_FLOAT, NORMALIZE], [erase(shape[0]), mix(shape[0])]
    assert finish(batch, first + then)[0].tobytes() == finish(finish(batch, first), then)[0].tobytes()


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("kind", ["each", "blend", "cut"])
@pytest.mark.parametrize("dtype", [np.float32, np.uint8])
def test_mixing_takes_from_the_mirrored_row(shape, kind, dtype):
    images, step, labels = pixels(shape).astype(dtype), mix(shape[0], kind), np.arange(shape[0])
    images.flags.writeable = False
    mixed, soft = finish((images, labels), [step])
    share = step["blend"].reshape(-1, 1, 1, 1).astype(float)
    expected = images * (1 - share) + images[::-1] * share
    for row, (top, left, bottom, right) in enumerate(step["boxes"]):
        expected[row, :, top:bottom, left:right] = images[-1 - row, :, top:bottom, left:right]
    assert (mixed.dtype, soft.dtype) == (dtype, np.float32)
    assert abs(mixed - expected).max() < (0.501 if dtype is np.uint8 else 1e-4)
    smoothed, own = np.eye(12)[labels] * 0.9 + 0.1 / 12, step["own"][:, None]
    np.testing.assert_allclose(soft, smoothed * own + smoothed[::-1] * (1 - own), atol=1e-6)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("kind", ["each", "blend", "cut"])
@pytest.mark.parametrize("start", [[], [TO_FLOAT], [TO_FLOAT, NORMALIZE]])
def test_tensors_get_the_same_values_as_arrays(shape, kind, start):
    steps = [*start, erase(shape[0], "random" if start else [1, 2, 3]), mix(shape[0], kind)]
    arrays = pixels(shape), np.arange(shape[0])
    tensors = tuple(map(torch.tensor, arrays))
    for expected, found in zip(finish(arrays, steps), finish(tensors, steps), strict=True):
        assert found.numpy().tobytes() == expected.tobytes()
    assert np.array_equal(tensors[0], arrays[0])


def test_a_batch_stays_on_its_device():
    batch = torch.zeros(SHAPES[1], dtype=torch.uint8, device="meta"), torch.zeros(7, dtype=torch.int32, device="meta")
    images, labels = finish(batch, [TO_FLOAT, NORMALIZE, erase(7), mix(7)])
    assert (images.device.type, images.dtype, labels.device.type, labels.shape) == (
        "meta",
        torch.float32,
        "meta",
        (7, 12),
    )


def test_a_named_tuple_keeps_its_type_and_other_parts():
    Batch = namedtuple("Batch", "x y name")
    batch = finish(Batch(pixels(SHAPES[0]), np.array([[3]]), ["a"]), [TO_FLOAT, mix(1)])
    assert (batch.x.dtype, batch.y.argmax(), batch.name) == (np.float32, 3, ["a"])


def test_noise_is_standard_normal_and_unrelated_between_neighbours_channels_and_keys():
    one, other = noise(1, (3, 150, 100)), noise(2, (3, 150, 100))
    assert abs(one.mean()) < 0.03 and abs(one.std() - 1) < 0.03 and abs((abs(one) > 1.96).mean() - 0.05) < 0.01
    for a, b in ((one, other), (one[0], one[1]), (one[:, 1:], one[:, :-1]), (one[..., 1:], one[..., :-1])):
        assert abs(np.corrcoef(a.ravel(), b.ravel())[0, 1]) < 0.03


def test_noise_is_pinned_because_server_and_client_must_agree():
    assert noise(2**64 - 1, (1, 2, 2)).ravel().tolist() == pytest.approx(
        [0.5205994, 0.8975978, -1.7093449, -0.0759764], abs=1e-6
    )


@pytest.mark.parametrize(
    ("images", "step", "message"),
    [
        (pixels(SHAPES[1]), NORMALIZE, "Normalize needs float images, not uint8; ToTensor"),
        (np.zeros((2, 8, 9, 3)), NORMALIZE, "3 values.*8 channels"),
        (pixels(SHAPES[1]), erase(7), "cannot put 'random' into uint8"),
        (pixels(SHAPES[1]), erase(7, [256]), "cannot put"),
        ({"x": 1}, TO_FLOAT, "needs the field 'image'"),
        ({"image": [1]}, TO_FLOAT, "stacked in one array"),
        (pixels(SHAPES[1]), mix(7), "'label'"),
        ((pixels(SHAPES[1]), np.ones(7)), mix(7), "integer labels"),
    ],
)
def test_a_batch_that_does_not_suit_a_step_is_explained(images, step, message):
    with pytest.raises(ConfigError, match=message):
        finish(images, [step])


@pytest.mark.parametrize(
    "steps",
    [
        None,
        ["to_float"],
        [{"op": "eval"}],
        [TO_FLOAT] * 1000,
        [{**NORMALIZE, "std": [0]}],
        [{**NORMALIZE, "std": [1, 1]}],
        [{**NORMALIZE, "mean": [float("nan")]}],
        [{**erase(7), "boxes": boxes(6)}],
        [{**erase(7), "boxes": boxes(7) * 100}],
        [{**mix(7), "boxes": -boxes(7)}],
        [{**mix(7), "num_classes": 10**12}],
        [{**mix(7), "own": np.full(7, np.nan)}],
    ],
)
def test_malformed_steps_are_protocol_errors(steps):
    with pytest.raises(ProtocolError):
        finish((np.zeros(SHAPES[1]), np.arange(7)), steps)


@settings(deadline=None, max_examples=200)
@given(st.data())
def test_any_value_in_a_step_gives_a_batch_or_one_of_our_errors(data):
    step = data.draw(st.sampled_from([NORMALIZE, erase(7), mix(7)]))
    scalars = (
        st.none() | st.booleans() | st.integers(-2, 300) | st.just(10**400) | st.floats(width=16) | st.text(max_size=3)
    )
    values = scalars | st.lists(scalars, max_size=3) | st.sampled_from([boxes(7), np.ones(7), np.array("random"), {}])
    step = {**step, data.draw(st.sampled_from(list(step))): data.draw(values)}
    try:
        images, _ = finish((pixels(SHAPES[1]), np.arange(7)), [TO_FLOAT, step])
    except DataServiceError as error:
        assert isinstance(error, ProtocolError | ConfigError)
    else:
        assert np.isfinite(images).all()
