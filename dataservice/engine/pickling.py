"""Pickles samples for the cache and between workers. Nothing from a request is ever unpickled."""

import io
import pickle
import sys
from typing import Any


def _tensor(array: Any) -> Any:
    import torch

    return torch.from_numpy(array)


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        # torch would write the whole storage of a tensor that is one row of a data set.
        torch = sys.modules.get("torch")
        if torch and type(value) is torch.Tensor and value.layout == torch.strided and value.dtype != torch.bfloat16:
            return _tensor, (value.numpy(force=True),)
        return NotImplemented


def dumps(sample: Any) -> bytes:
    file = io.BytesIO()
    _Pickler(file, 5).dump(sample)
    return file.getvalue()
