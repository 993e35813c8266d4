import numpy as np
import pytest
import torch

from dataservice.config.context import Bound
from dataservice.config.specs import Component
from dataservice.transforms.base import Collate
from dataservice_client.errors import CollateError, ConfigError, LimitExceeded


@pytest.fixture
def pad(context):
    return lambda samples, **args: Collate.build(Bound(Component(type="PadCollate", args=args), context))(samples)


def listed(batch):
    return {name: value.tolist() if isinstance(value, np.ndarray) else value for name, value in batch.items()}


@pytest.mark.parametrize("make", [list, torch.tensor, lambda ids: np.array(ids, np.uint16)])
def test_tokens_get_an_attention_mask_and_ignored_labels(pad, make):
    samples = [{"input_ids": make(ids), "labels": make(ids), "id": len(ids)} for ids in ([5, 6, 7], [8])]
    assert listed(pad(samples, pad_value=1)) == {
        "input_ids": [[5, 6, 7], [8, 1, 1]],
        "labels": [[5, 6, 7], [8, -100, -100]],
        "id": [3, 1],
        "input_ids_lengths": [3, 1],
        "attention_mask": [[1, 1, 1], [1, 0, 0]],
    }


def test_left_padding_rounds_up_and_keeps_a_given_attention_mask(pad):
    samples = [{"input_ids": [5, 6, 7], "attention_mask": [1, 0, 1]}, {"input_ids": [], "attention_mask": []}]
    batch = pad(samples, side="left", pad_to_multiple_of=4, pad_value={"input_ids": 9}, lengths=False)
    assert listed(batch) == {"input_ids": [[9, 5, 6, 7], [9] * 4], "attention_mask": [[0, 1, 0, 1], [0] * 4]}
    assert batch["input_ids"].dtype == np.int64


def test_the_mask_follows_the_side(pad):
    padded, lengths, mask = pad([[1, 2], [3]], side="left", pad_to_length=3)
    assert (padded.tolist(), lengths.tolist()) == ([[0, 1, 2], [0, 0, 3]], [2, 1])
    assert mask.tolist() == [[False, True, True], [False, False, True]]


def test_the_fields_of_a_batch_do_not_depend_on_whether_it_is_ragged(pad):
    assert list(pad([{"x": [1]}, {"x": [2]}])) == list(pad([{"x": [1]}, {"x": [2, 3]}])) == ["x", "x_lengths", "x_mask"]


def test_a_pair_gets_lengths_and_mask_at_its_end(pad):
    samples = [(np.ones((2, 3)), 0), (np.ones((2, 1)), 1)]
    sound, label, lengths, mask = pad(samples, axis=-1)
    assert (sound.sum(2).tolist(), label.tolist()) == ([[3, 3], [1, 1]], [0, 1])
    assert lengths.tolist() == mask.sum(1).tolist() == [3, 1]
    assert len(pad(samples, axis=-1, lengths=False, masks=False)) == 2


@pytest.mark.parametrize("kind", [tuple, list])
def test_the_first_item_of_a_pair_may_be_an_image(pad, kind):
    images, labels, sizes, _ = pad([kind([np.ones((5, 9, 3)), 0]), kind([np.ones((7, 6, 3)), 1])])
    assert (images.shape, labels.tolist(), sizes.tolist()) == ((2, 7, 9, 3), [0, 1], [[5, 9], [7, 6]])


@pytest.mark.parametrize("channels_first", [False, True])
def test_unequal_images_and_ragged_boxes_are_padded_at_the_far_corner(pad, channels_first):
    def sample(height, width, boxes):
        image = np.ones((3, height, width) if channels_first else (height, width, 3), np.uint8)
        masks = np.ones((len(boxes), height, width), bool)
        return {"image": image, "target": {"boxes": boxes, "masks": masks, "names": ["cat"] * len(boxes)}}

    batch = pad([sample(5, 9, []), sample(7, 6, [[0.5, 1, 2, 3]] * 3)], pad_to_multiple_of=4)
    assert batch["image"].shape == ((2, 3, 8, 12) if channels_first else (2, 8, 12, 3))
    assert batch["image_sizes"].tolist() == [[5, 9], [7, 6]]
    assert np.array_equal(batch["image"].max(1 if channels_first else 3), batch["image_mask"])
    assert batch["image_mask"][1, :7, :6].all() and batch["image_mask"][1].sum() == 42
    target = batch["target"]
    assert (target["boxes"].shape, target["masks"].shape) == ((2, 4, 4), (2, 3, 8, 12))
    assert (target["boxes_lengths"].tolist(), target["names"]) == ([0, 3], [[], ["cat"] * 3])


def test_only_chosen_fields_are_padded_and_listed_ones_stay_ragged(pad):
    samples = [{"x": [1] * size, "y": np.ones(3), "z": [[1] * size, [2]]} for size in (1, 2)]
    batch = pad(samples, fields=["x"], listed=["z"], pad_to_multiple_of=8, masks=False)
    assert list(batch) == ["x", "y", "z", "x_lengths"]
    assert (batch["x"].shape, batch["y"].shape, batch["z"]) == ((2, 8), (2, 3), [[[1], [2]], [[1, 1], [2]]])


@pytest.mark.parametrize(
    ("values", "args", "error", "message"),
    [
        ([np.ones((2, 3)), np.ones((2, 4))], {}, CollateError, r"'x'.*\(2, 3\).*\(2, 4\).*axis"),
        ([[1], [1, 2, 3]], {"pad_to_length": 2}, CollateError, "sample 1 has the length 3"),
        ([np.ones(1, np.uint8)] * 2, {"pad_value": -1}, CollateError, "uint8 cannot hold the pad_value -1"),
        ([[1], [2]], {"pad_value": 0.5}, CollateError, "cannot hold"),
        ([[1], None], {}, CollateError, "NoneType"),
        ([[1], 2], {}, CollateError, "shape"),
        ([[[1], [1, 2]]], {}, CollateError, "unequal lists"),
        ([[1], [2]], {"pad_value": {"y": 1}}, ConfigError, r"\['y'\].*\['x'\]"),
        ([[1], [2]], {"pad_to_length": 1 << 30}, LimitExceeded, "limit"),
        ([[1], [2]], {"pad_to_length": 6, "pad_to_multiple_of": 4}, ConfigError, "not a multiple"),
    ],
)
def test_what_cannot_be_padded_is_refused(pad, values, args, error, message):
    with pytest.raises(error, match=message):
        pad([{"x": value} for value in values], **args)
