"""A batch as JSON, for people and for programs that have no safetensors reader."""

import base64
import json
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from dataservice_client import array_json, frames, wire
from dataservice_client.frameworks import Delivery


class BatchJson(BaseModel):
    model_config = ConfigDict(extra="allow")

    batch: Any = Field(description="Arrays are {dtype, shape, data} with flat data, and bytes are {base64}.")
    indices: list[int]
    valid: list[bool]
    epoch: int
    step: int


def _write(value: Any) -> Iterator[bytes | memoryview]:
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        yield from array_json.write(value)
    elif isinstance(value, np.ndarray | np.generic):
        yield from _write(value.tolist() if value.dtype.kind not in "Mm" else value.astype(str).tolist())
    elif isinstance(value, Mapping):
        yield b"{"
        for number, (key, item) in enumerate(value.items()):
            yield b"," * (number > 0) + json.dumps(str(key)).encode() + b":"
            yield from _write(item)
        yield b"}"
    elif isinstance(value, list | tuple):
        yield b"["
        for number, item in enumerate(value):
            yield b"," * (number > 0)
            yield from _write(item)
        yield b"]"
    elif isinstance(value, bytes):
        yield from _write({"base64": base64.b64encode(value).decode()})
    elif isinstance(value, complex):
        yield from _write([value.real, value.imag])
    else:
        text = json.dumps(value)
        yield (json.dumps(text) if text in ("NaN", "Infinity", "-Infinity") else text).encode()


def to_json(data: bytes) -> bytes:
    frame = frames.parse(*wire.load(data))
    rows = {"indices": frame.indices.tolist(), "valid": frame.valid.tolist()}
    return b"".join(_write({**frame.info, **rows, "batch": Delivery().prepare(frame.batch, [])}))
