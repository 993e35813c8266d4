"""Turns text into token ids and labels."""

import os
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from dataservice import hashing
from dataservice.config.context import Context
from dataservice.config.specs import unknown
from dataservice.hashing import Draws
from dataservice.transforms import tokenizer_files
from dataservice.transforms.base import Transform
from dataservice.transforms.templates import Template
from dataservice_client.errors import ConfigError, DecodeError

IGNORED = -100
"""The label that torch's and Hugging Face's losses skip."""

_Text = Annotated[str, Field(max_length=1 << 16)]
_TEXTS_A_CALL = 64


class Tokenize(Transform):
    """Tokenises text with Hugging Face `tokenizers`. Gives `input_ids` and `labels`: int64, and not shifted.

    `tokenizer` is a tokenizer.json, its folder or, in the server's config, a hub name (at `revision`).
    `prompt` and `completion` are templates in which `{name}` stands for a field of the sample. They are joined and
    tokenised as one text, and `labels` is -100 on the prompt.
    `eos` ends each text: true for the token that the files beside the tokenizer name, or a token, an id, or false.
    `add_special_tokens` lets the tokenizer add its own, such as BOS. `max_length` cuts off the end of longer texts.
    `keep` names fields of the sample to pass on; the others are dropped.
    """

    deterministic = True
    needs_channels_last = False

    def __init__(
        self,
        tokenizer: Annotated[str, Field(min_length=1, max_length=4096)],
        prompt: _Text = "",
        completion: _Text = "{text}",
        eos: bool | int | _Text = True,
        add_special_tokens: bool = True,
        max_length: Annotated[int, Field(ge=1, le=1 << 31)] | None = None,
        keep: Annotated[tuple[str, ...], Field(max_length=256)] = (),
        revision: _Text | None = None,
        *,
        context: Context,
    ) -> None:
        self._prompt, self._completion = Template("prompt", prompt), Template("completion", completion)
        self._add_special_tokens, self._max_length, self._keep = add_special_tokens, max_length, keep
        self._path = tokenizer_files.find(tokenizer, revision, context)
        self._checksum = tokenizer_files.checksum(self._path)
        self._tokenizer  # noqa: B018  A bad file fails here, not at the first sample.
        self._eos = None if eos is False else self._eos_id(eos, context)
        self.version = hashing.digest(Transform.version, self._checksum, self._eos)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_tokenizer"}

    @cached_property
    def _tokenizer(self) -> Any:
        return tokenizer_files.load(self._path, self._checksum)

    def _eos_id(self, eos: int | str, context: Context) -> int:
        token = tokenizer_files.declared_eos(self._path, context) if eos is True else eos
        if isinstance(token, int) and 0 <= token < 1 << 31 and self._tokenizer.id_to_token(token) is not None:
            return token
        if isinstance(token, str) and (found := self._tokenizer.token_to_id(token)) is not None:
            return int(found)
        if token is None:
            raise ConfigError(
                f"no file beside {self._path} names its end-of-sequence token; set eos to that token, or to false"
            )
        raise ConfigError(f"eos: {token!r:.100} is not in the tokenizer's vocabulary")

    def __call__(self, sample: Any, draws: Draws) -> dict[str, Any]:
        prompt, text = self._texts(sample)
        ids = np.array(self._ended(self._encode(text))[: self._max_length], np.int64)
        labels = ids.copy()
        if prompt:
            # A token that spans the boundary holds some of the completion, so it is learned.
            alone = np.array(self._encode(prompt)[: len(ids)], np.int64)
            labels[: len(alone)][np.logical_and.accumulate(alone == ids[: len(alone)])] = IGNORED
        kept = {}
        for name in self._keep:
            fields = sample if isinstance(sample, Mapping) else {}
            if name not in fields:
                raise ConfigError(f"Tokenize: keep names an {unknown('field', name, map(str, fields))}")
            kept[name] = fields[name]
        return {**kept, "input_ids": ids, "labels": labels}

    def decode(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(ids, skip_special_tokens=False))

    def lengths(self, samples: Sequence[Any]) -> list[int]:
        """Return the length of each sample's `input_ids`. It uses every core: the other workers wait for it."""
        texts = [self._texts(sample)[1] for sample in samples]
        encode = getattr(self._tokenizer, "encode_batch_fast", self._tokenizer.encode_batch)

        def count(start: int) -> list[int]:
            encodings = encode(texts[start : start + _TEXTS_A_CALL], add_special_tokens=self._add_special_tokens)
            return [len(self._ended(encoding.ids)[: self._max_length]) for encoding in encodings]

        with ThreadPoolExecutor(os.cpu_count()) as threads:
            return [length for part in threads.map(count, range(0, len(texts), _TEXTS_A_CALL)) for length in part]

    def _texts(self, sample: Any) -> tuple[str, str]:
        fields = {"text": sample} if isinstance(sample, str) else sample
        prompt = self._prompt.fill(fields)
        return prompt, prompt + self._completion.fill(fields)

    def _encode(self, text: str) -> list[int]:
        try:
            ids: list[int] = self._tokenizer.encode(text, add_special_tokens=self._add_special_tokens).ids
        except Exception as error:  # Version 0 raises plain Exception.
            raise DecodeError(f"the text cannot be tokenised: {error}") from error
        return ids

    def _ended(self, ids: list[int]) -> list[int]:
        return ids if self._eos is None or ids[-1:] == [self._eos] else [*ids, self._eos]
