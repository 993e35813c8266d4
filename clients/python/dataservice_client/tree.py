"""Splits a batch into named tensors and a JSON description of its structure, and joins them again.

JSON's null, booleans, numbers, strings and lists stand for themselves. Every JSON object is a tagged node.
"""

import functools
import math
import pickle
from collections import OrderedDict, namedtuple
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from .arrays import as_array
from .errors import CollateError, ProtocolError
from .wire import CODES, Array, Stack

_PLAIN = frozenset((str, int, bool, type(None)))


def pack(value: Any, name: str, tensors: dict[str, Array], objects: bool = False) -> Any:
    """Describe `value`, adding its arrays to `tensors` under names that start with `name`.

    `objects` pickles instances of other classes. Only a program's private server sets it.
    """
    kind = type(value)
    if kind in _PLAIN:
        return value
    if kind is float:
        return value if math.isfinite(value) else {"float": repr(value)}
    if (kind is np.ndarray and not value.dtype.hasobject) or (kind is Stack and value.dtype in CODES):
        return _pack_array(value, name, tensors)

    def part(key: object, item: Any) -> Any:
        return pack(item, f"{name}.{key}" if name else str(key), tensors, objects)

    if kind is list:
        return value if _PLAIN.issuperset(map(type, value)) else [part(*item) for item in enumerate(value)]
    if kind is tuple:
        return {"tuple": [part(*item) for item in enumerate(value)]}
    if isinstance(value, Mapping) and (kind in (dict, OrderedDict) or not objects):
        order = {"ordered": True} if isinstance(value, OrderedDict) else {}
        if all(type(key) is str for key in value):
            return {"dict": {key: part(key, item) for key, item in value.items()}, **order}
        return {"items": [[part("key", key), part(key, item)] for key, item in value.items()], **order}
    if isinstance(value, bytes | bytearray):
        return {"bytes": _add(np.frombuffer(value, np.uint8), name, tensors)}
    if isinstance(value, str):
        return str(value)
    if isinstance(value, np.generic | complex):
        return {"scalar": _pack_array(np.asarray(value), name, tensors)}
    if (not objects or _is_tensor(value)) and (array := as_array(value)) is not None:
        return part("objects", array.tolist()) if array.dtype.hasobject else _pack_array(array, name, tensors)
    if objects:
        return {"object": _add(np.frombuffer(pickle.dumps(value, 5), np.uint8), name, tensors)}
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return {"tuple": [part(*item) for item in zip(value._fields, value, strict=True)], "class": _class_of(value)}
    if isinstance(value, list | tuple):
        return pack(list(value) if isinstance(value, list) else tuple(value), name, tensors)
    raise CollateError(
        f"the batch holds a {kind.__name__} at {name or 'its top'!r}, which cannot be sent; "
        "use arrays, numbers, strings, bytes, lists, tuples and dicts"
    )


def _is_tensor(value: Any) -> bool:
    dense = str(getattr(value, "layout", "strided")).endswith("strided") or type(value).__module__.startswith("paddle")
    return hasattr(type(value), "__dlpack__") and dense and not isinstance(value, np.ndarray)


def _class_of(value: Any) -> list[str]:
    return [type(value).__name__, *value._fields]


def _add(array: Array, name: str, tensors: dict[str, Array]) -> str:
    name = name.encode(errors="replace").decode() or "batch"
    while name in tensors or name == "__metadata__":
        name += "'"
    tensors[name] = array
    return name


def _pack_array(array: Array, name: str, tensors: dict[str, Array]) -> dict[str, Any]:
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    if array.dtype in CODES:
        return {"tensor": _add(array, name, tensors)}
    # Safetensors has no code for this dtype, so it travels as bytes.
    raw = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    dtype = np.lib.format.dtype_to_descr(array.dtype)
    return {"tensor": _add(raw, name, tensors), "dtype": dtype, "shape": array.shape}


@functools.lru_cache(256)
def _named_tuple(name: str, *fields: str) -> Any:
    return namedtuple(name, fields, rename=True)


def unpack(node: Any, tensors: dict[str, Array], objects: bool = False) -> Any:
    try:
        return _unpack(node, tensors, objects)
    except (KeyError, ValueError, TypeError, AttributeError, IndexError, OverflowError, RecursionError) as error:
        raise ProtocolError(f"a frame describes its batch wrongly: {error!r}") from error


def _unpack(node: Any, tensors: dict[str, Array], objects: bool) -> Any:
    if type(node) is list:
        return [item if type(item) in _PLAIN else _unpack(item, tensors, objects) for item in node]
    if type(node) is not dict:
        return node
    if "tensor" in node:
        array = tensors[node["tensor"]]
        if "dtype" in node:
            return array.view(np.lib.format.descr_to_dtype(node["dtype"])).reshape(node["shape"])
        return array
    if "dict" in node or "items" in node:
        pairs = node["dict"].items() if "dict" in node else node["items"]
        mapping = {_unpack(key, tensors, objects): _unpack(item, tensors, objects) for key, item in pairs}
        return OrderedDict(mapping) if "ordered" in node else mapping
    if "tuple" in node:
        items = _unpack(node["tuple"], tensors, objects)
        return _named_tuple(*node["class"])(*items) if "class" in node else tuple(items)
    if "bytes" in node:
        return tensors[node["bytes"]].tobytes()
    if "scalar" in node:
        return _unpack(node["scalar"], tensors, objects)[()]
    if "object" in node and objects:
        return pickle.loads(tensors[node["object"]].data)
    return float(node["float"])


def map_arrays(convert: Callable[[Any], Any], batch: Any, leaf: Any = np.ndarray) -> Any:
    """Return `batch` with each instance of `leaf` converted."""
    if isinstance(batch, leaf):
        return convert(batch)
    if type(batch) in (dict, OrderedDict):
        return type(batch)({key: map_arrays(convert, item, leaf) for key, item in batch.items()})
    if isinstance(batch, list | tuple):
        items = [item if type(item) in _PLAIN else map_arrays(convert, item, leaf) for item in batch]
        return batch._make(items) if hasattr(batch, "_make") else type(batch)(items)
    return batch
