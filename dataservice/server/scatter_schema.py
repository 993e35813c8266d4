"""The OpenAPI entry of /slice_scatter. The route reads its own body, so FastAPI cannot derive it."""

from typing import Any

from dataservice_client import array_json, exact, wire
from dataservice_client.scatter_arguments import PADDLE, TORCH

Schema = dict[str, Any]


def _list_of(items: Schema, **more: Any) -> Schema:
    return {"type": "array", "items": items, **more}


def _object(title: str, properties: dict[str, Schema], required: tuple[str, ...]) -> Schema:
    return {
        "title": title,
        "type": "object",
        "properties": properties,
        "required": list(required),
        "additionalProperties": False,
    }


_INTEGER: Schema = {"type": "integer"}
_BOUND: Schema = {"type": ["integer", "null"]}
_STEP: Schema = {"type": "integer", "not": {"const": 0}}
_NUMBER: Schema = {
    "anyOf": [{"type": "number"}, {"type": "boolean"}, {"type": "string", "enum": list(exact.NOT_FINITE)}]
}
_TYPED = _object(
    "TypedArray",
    {
        "dtype": {"type": "string", "enum": list(array_json.DTYPES)},
        "shape": _list_of({"type": "integer", "minimum": 0}, maxItems=exact.MAX_AXES),
        "data": _list_of(
            {"anyOf": [*_NUMBER["anyOf"], _list_of(_NUMBER, minItems=2, maxItems=2)]},
            description="Flat, in row-major order. A complex element is [real, imaginary].",
        ),
    },
    ("dtype", "shape", "data"),
)
_NESTED = _list_of({"anyOf": [*_NUMBER["anyOf"], _list_of({})]}, title="NestedLists")
_ARRAY: Schema = {"anyOf": [_TYPED, _NESTED, *_NUMBER["anyOf"]]}
_PADDLE = dict(zip(PADDLE, (_ARRAY, _ARRAY, *map(_list_of, (_INTEGER, _BOUND, _BOUND, _STEP))), strict=True))
_TORCH = dict(
    zip(TORCH, (_ARRAY, _ARRAY, {**_INTEGER, "default": 0}, _BOUND, _BOUND, {**_STEP, "default": 1}), strict=True)
)
_FILE: Schema = {"schema": {"type": "string", "format": "binary"}}
_ERROR: Schema = {
    "type": "object",
    "properties": {"error": {"type": "string"}, "detail": {"type": "string"}},
    "required": ["error", "detail"],
}

_EXAMPLES = {
    "paddle": {
        "x": [[0, 0, 0], [0, 0, 0]],
        "value": [[1], [2]],
        "axes": [1],
        "starts": [0],
        "ends": [3],
        "strides": [2],
    },
    "torch": {"input": {"dtype": "float32", "shape": [4], "data": [0, 0, 0, 0]}, "src": [1.5, "NaN"], "start": 2},
}

OPERATION: Schema = {
    "parameters": [
        {
            "name": name,
            "in": "query",
            "description": "For a safetensors request. `null` is an open bound.",
            "schema": _list_of(_INTEGER) if name in PADDLE else _INTEGER,
        }
        for name in PADDLE[2:] + TORCH[2:]
    ],
    "requestBody": {
        "required": True,
        "content": {
            "application/json": {
                "schema": {"anyOf": [_object("PaddleForm", _PADDLE, PADDLE), _object("TorchForm", _TORCH, TORCH[:2])]},
                "examples": {name: {"value": example} for name, example in _EXAMPLES.items()},
            },
            wire.MEDIA_TYPE: _FILE,
            "application/octet-stream": _FILE,
        },
    },
    "responses": {
        "200": {
            "description": "The result, with the dtype and shape of `x`.",
            "content": {
                "application/json": {
                    "schema": _TYPED,
                    "example": {"dtype": "int64", "shape": [2, 3], "data": [1, 0, 1, 2, 0, 2]},
                },
                wire.MEDIA_TYPE: _FILE,
                "application/octet-stream": _FILE,
            },
        },
        **{
            status: {"description": meaning, "content": {"application/json": {"schema": _ERROR}}}
            for status, meaning in {
                "400": "The body is not a safetensors file.",
                "413": "The body or an array is past a limit.",
                "422": "An argument is wrong, or the dtype of `x` cannot hold a value.",
            }.items()
        },
    },
}
