"""Joins samples into batches of NumPy arrays."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from dataservice import limits
from dataservice.imaging import Encoded
from dataservice.transforms.base import Collate
from dataservice.transforms.joining import Mismatch, fields_of, in_field, join, stack
from dataservice.transforms.padding import Padder
from dataservice_client.arrays import as_array
from dataservice_client.buffers import Buffers
from dataservice_client.errors import CollateError, ConfigError
from dataservice_client.finish import Allocate

Length = Annotated[int, Field(ge=1, le=limits.BATCH_BYTES)]


class _Joining(Collate):
    """A collate that reports its mismatches by sample."""

    allocate: Allocate = Buffers().array
    """Where large stacked fields get their memory."""

    def __call__(self, samples: Sequence[Any], indices: Sequence[int] | None = None) -> Any:
        if not len(samples):
            raise CollateError("cannot collate a batch of no samples")
        try:
            return self.join(list(samples))
        except Mismatch as mismatch:
            raise mismatch.explained(indices) from None

    def join(self, samples: list[Any]) -> Any:
        raise NotImplementedError


class DefaultCollate(_Joining):
    """Collates as torch does, into NumPy arrays.

    Numbers, arrays, tensors and PIL images are stacked on a new first axis. Strings and bytes are listed. Mappings,
    tuples and lists keep their structure, with a batch in each place: so lists of token ids are transposed, and want
    `PadCollate`. All samples must have the same keys and shapes.
    """

    stacks_images = True

    def __init__(self) -> None:
        pass

    def join(self, samples: list[Any]) -> Any:
        return join(samples, None if self.lazily else self.allocate)


class PadCollate(_Joining):
    """Pads arrays and lists of numbers to the longest in the batch, and says where the padding is.

    A padded field `x` gains `x_lengths` and a boolean `x_mask` that is true for real values; turn them off with
    `lengths` and `masks`. The mask of `input_ids` is an int64 `attention_mask`, and stands for the other token fields
    too. A batch of tuples gets the lengths and the mask of each padded item at its end. Lists of strings are listed,
    and the rest is collated by default.

    `fields` pads only the fields with those names or positions. `listed` leaves fields as lists of their samples'
    values. `pad_value` is a number, or a number for each field by name; unless named, `labels` pads with -100,
    `special_tokens_mask` with 1, and `attention_mask`, `token_type_ids` and `position_ids` with 0. `side` is where
    the padding goes, and `axis` is the one that varies: the first or the last. The length is rounded up to
    `pad_to_multiple_of`, or is always `pad_to_length`.

    `image`, `img`, `mask`, `masks` and a tuple's first item with three axes are padded below and to the right, so
    that boxes stay in place. An image gains `image_sizes` (height, width) and `image_mask`.
    """

    def __init__(
        self,
        fields: list[str | int] | None = None,
        pad_value: int | float | dict[str | int, int | float] = 0,
        pad_to_multiple_of: Length = 1,
        pad_to_length: Length | None = None,
        side: Literal["right", "left"] = "right",
        axis: Literal[0, -1] = 0,
        lengths: bool = True,
        masks: bool = True,
        listed: list[str | int] | None = None,
    ) -> None:
        if pad_to_length and pad_to_length % pad_to_multiple_of:
            raise ConfigError(f"PadCollate: pad_to_length={pad_to_length} is not a multiple of {pad_to_multiple_of}")
        self._padder = Padder(
            fields=None if fields is None else frozenset(map(str, fields)),
            listed=frozenset(map(str, listed or ())),
            values={str(name): value for name, value in pad_value.items()} if isinstance(pad_value, dict) else {},
            value=0 if isinstance(pad_value, dict) else pad_value,
            multiple=pad_to_multiple_of,
            length=pad_to_length,
            left=side == "left",
            axis=axis,
            lengths=lengths,
            masks=masks,
        )

    def join(self, samples: list[Any]) -> Any:
        return self._padder.join(samples, self.allocate)


class ICDARCollectFN(_Joining):
    """Collates mappings as DBNet does: arrays, tensors and PIL images are stacked, and every other field is listed."""

    stacks_images = True

    def __init__(self) -> None:
        pass

    def join(self, samples: list[Any]) -> Any:
        if not isinstance(samples[0], Mapping):
            raise Mismatch("ICDARCollectFN needs mappings, and {0} has the type {t}", 0, t=type(samples[0]).__name__)
        batch = fields_of(samples, set(map(type, samples)))
        for name, values in batch.items():
            if any(map(_has_axes, values)):
                batch[name] = in_field(
                    name, stack, values, set(map(type, values)), None if self.lazily else self.allocate
                )
        return batch


def _has_axes(value: Any) -> bool:
    return isinstance(value, Encoded) or (not isinstance(value, np.generic) and as_array(value) is not None)
