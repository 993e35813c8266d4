"""Text templates that can only name fields. `str.format` would also reach attributes and pad to any width."""

import reprlib
import string
from collections.abc import Mapping
from typing import Any

import numpy as np

from dataservice import limits
from dataservice.config.specs import unknown
from dataservice_client.errors import ConfigError, DecodeError

MAX_CHARACTERS = 1 << 24


class Template:
    """`{name}` stands for a field, `{name.key}` and `{name.0}` for something inside one, and `{{` for a brace."""

    def __init__(self, argument: str, text: str) -> None:
        self._argument = argument
        try:
            parsed = list(string.Formatter().parse(text))
        except ValueError as error:
            raise ConfigError(f"{argument}: {error}; write a plain brace twice") from None
        for _, field, width, conversion in parsed:
            if width or conversion or field == "" or (field and ("[" in field or ".__" in field)):
                raise ConfigError(
                    f"{argument}: {reprlib.repr(text)} may only name fields, as {{name}} or {{name.key}}, "
                    "with no format, conversion, attribute or brackets; write a plain brace twice"
                )
        self._parts = [(literal, field) for literal, field, _, _ in parsed]

    def fill(self, sample: Any) -> str:
        pieces = []
        for literal, field in self._parts:
            pieces.append(literal)
            if field:
                pieces.append(self._text(sample, field))
        limits.check("the number of characters in a text", sum(map(len, pieces)), MAX_CHARACTERS)
        return "".join(pieces)

    def _text(self, sample: Any, field: str) -> str:
        value = sample
        for key in [field] if isinstance(sample, Mapping) and field in sample else field.split("."):
            if isinstance(value, Mapping) and key in value:
                value = value[key]
            elif isinstance(value, list | tuple) and key.isdecimal() and len(key) < 20 and int(key) < len(value):
                value = value[int(key)]
            elif isinstance(value, Mapping):
                raise ConfigError(f"Tokenize: {self._argument} names an {unknown('field', key, map(str, value))}")
            else:
                raise ConfigError(
                    f"Tokenize: {self._argument} names {field!r}, but a {type(value).__name__} has no {key!r}"
                )
        if isinstance(value, str | int | float | np.number):
            return str(value)
        if isinstance(value, bytes):
            try:
                return value.decode()
            except UnicodeDecodeError as error:
                raise DecodeError(f"the field {field!r} is not UTF-8 text: {error}") from None
        raise DecodeError(
            f"the field {field!r} is {'null' if value is None else f'a {type(value).__name__}'}, not text"
        )
