"""The frames of a stream: safetensors files whose metadata says what they are. docs/http-api.md describes them."""

import json
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from . import tree, wire
from .errors import ProtocolError
from .finish import Step
from .wire import Array

FORMAT = "dataservice/1"
INDICES, VALID = "__indices__", "__valid__"
_CURSOR: dict[str, type] = {"epoch": int, "end": int}
_INFO: dict[str, dict[str, type]] = {
    "open": {"fingerprint": str, "version": str, "order": str, "spec": str},
    "batch": {**_CURSOR, "offset": int, "step": int, "last": bool},
    "end": _CURSOR,
    "beat": {},
    "error": {},
}


@dataclass(slots=True)
class Frame:
    kind: str
    info: dict[str, Any]
    batch: Any = None
    steps: list[Step] = field(default_factory=list)
    indices: Array = field(default_factory=lambda: np.empty(0, np.int64))
    valid: Array = field(default_factory=lambda: np.empty(0, bool))
    size: int = 0


def notice(kind: str, info: dict[str, Any]) -> bytes:
    """Return a frame that holds no batch."""
    return wire.dump({}, {"format": FORMAT, "kind": kind, "info": wire.to_json(info)})


def lay_out(frame: Frame, objects: bool = False) -> tuple[bytes, list[Array]]:
    tensors = {INDICES: frame.indices, VALID: frame.valid}
    metadata = {"format": FORMAT, "kind": frame.kind, "info": wire.to_json(frame.info)}
    metadata["batch"] = wire.to_json(tree.pack(frame.batch, "", tensors, objects))
    if frame.steps:
        metadata["finish"] = wire.to_json(tree.pack(frame.steps, "__finish__", tensors))
    return wire.lay_out(tensors, metadata)


def parse(tensors: dict[str, Array], metadata: dict[str, str], objects: bool = False) -> Frame:
    if metadata.get("format") != FORMAT:
        raise ProtocolError(f"a frame has the format {metadata.get('format')!r}; this client reads {FORMAT!r}")
    try:
        kind, info = metadata["kind"], json.loads(metadata["info"])
        if type(info) is not dict or not all(type(info[name]) is due for name, due in _INFO[kind].items()):
            raise ValueError("its info has a value of the wrong type")
        if kind != "batch":
            return Frame(kind, info)
        batch = tree.unpack(json.loads(metadata["batch"]), tensors, objects)
        steps = tree.unpack(json.loads(metadata["finish"]), tensors) if "finish" in metadata else []
        return Frame(kind, info, batch, steps, tensors[INDICES], tensors[VALID])
    except (KeyError, ValueError, RecursionError) as error:
        raise ProtocolError(f"a frame's metadata is incomplete: {error!r}") from error
