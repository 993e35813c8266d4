"""Finds and loads a Hugging Face tokenizer.json, under version 0 or 1 of `tokenizers`."""

import contextlib
import functools
import json
import os
import re
from pathlib import Path
from typing import Any

import xxhash

from dataservice import limits
from dataservice.config.context import Context, is_url
from dataservice_client.errors import AccessDenied, ConfigError, DatasetChanged

_NAME = "tokenizer.json"
_FILE_BYTES = 256 << 20
_HUB_NAME = re.compile(r"\w[\w.-]*(/[\w.-]+)?")
# Where the files beside a tokenizer name its end-of-sequence token.
_EOS_KEYS = {
    "tokenizer_config.json": "eos_token",
    "special_tokens_map.json": "eos_token",
    "config.json": "eos_token_id",
}


def _library() -> Any:
    # Workers already fill the cores, and a thread pool does not survive a fork.
    serial = os.environ.setdefault("TOKENIZERS_PARALLELISM", "false") == "false"
    try:
        import tokenizers
    except ImportError:
        raise ConfigError("Tokenize needs the tokenizers package: pip install 'dataservice[text]'") from None
    if serial and hasattr(tokenizers, "set_max_threads"):
        tokenizers.set_max_threads(1)
    return tokenizers


def find(name: str, revision: str | None, context: Context) -> str:
    """Return the path of the tokenizer.json that a file, a folder or a hub name stands for."""
    _library()
    may_be_on_hub = _HUB_NAME.fullmatch(name) and not name.endswith(".json")
    hint = "; only the server's config may name a tokenizer on the hub" if may_be_on_hub else ""
    try:
        path = context.resolve(name)
    except AccessDenied as error:
        raise AccessDenied(f"{error}{hint}") from None
    if is_url(path):
        raise ConfigError(f"the tokenizer {name!r} is a URL; give a local file or folder, or a hub name")
    if os.path.isdir(path):
        path = context.resolve(_NAME, path)
    elif may_be_on_hub and context.trusted and not os.path.exists(path):
        return _download(name, revision)
    if not os.path.isfile(path):
        raise ConfigError(
            f"the tokenizer {path} does not exist or is not a regular file{'' if context.trusted else hint}"
        )
    return path


@functools.cache
def _download(name: str, revision: str | None) -> str:
    import huggingface_hub

    try:
        folder = huggingface_hub.snapshot_download(name, revision=revision, allow_patterns=[_NAME, *_EOS_KEYS])
    except Exception as error:  # The hub's client raises its HTTP library's errors too.
        raise ConfigError(
            f"the tokenizer {name!r} is not a local path, and the hub did not give it: {error}"
        ) from error
    if not os.path.isfile(path := os.path.join(folder, _NAME)):
        raise ConfigError(f"{name!r} on the hub has no {_NAME}")
    return path


def _read(path: str) -> bytes:
    limits.check(f"the size of {path}", os.path.getsize(path), _FILE_BYTES)
    return Path(path).read_bytes()


def checksum(path: str) -> str:
    return xxhash.xxh3_128_hexdigest(_read(path))


@functools.lru_cache(maxsize=4)
def load(path: str, expected: str) -> Any:
    """Return the tokenizer whose file has this checksum, without the file's padding, truncation and dropout."""
    data, library = _read(path), _library()
    if xxhash.xxh3_128_hexdigest(data) != expected:
        raise DatasetChanged(f"the tokenizer {path} has changed while in use", file=path)
    try:
        settings: dict[str, Any] = {**json.loads(data), "padding": None, "truncation": None}
        if settings["model"].get("dropout"):
            settings["model"]["dropout"] = None
        tokenizer = library.Tokenizer.from_str(json.dumps(settings))
        return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
    except Exception as error:  # Version 0 raises plain Exception.
        raise ConfigError(f"{path} is not a {_NAME}: {type(error).__name__}: {str(error)[:200]}") from error


def declared_eos(path: str, context: Context) -> str | int | None:
    """Return the end-of-sequence token, or its id, that the files beside a tokenizer name."""
    for name, key in _EOS_KEYS.items():
        with contextlib.suppress(AccessDenied, OSError, ValueError, AttributeError, RecursionError):
            beside = context.resolve(name, os.path.dirname(path))
            token = json.loads(_read(beside)).get(key) if os.path.isfile(beside) else None
            token = token.get("content") if isinstance(token, dict) else token
            if isinstance(token, str | int):
                return token
    return None
