"""A small tokenizer and in-memory documents for the text tests."""

import json

from dataservice import hashing
from dataservice.config.context import Bound
from dataservice.config.specs import Component
from dataservice.sources.base import Source
from dataservice.transforms.base import Transform

BOS, EOS = 256, 257
_MERGES = [("Ġ", "t"), ("h", "e"), ("Ġt", "he"), ("Ġ", "1"), ("Ġ1", "8"), ("i", "n"), ("Ġ", "a"), ("e", "r")]


def write_tokenizer(folder, **changes):
    """Write a byte-level BPE tokenizer that adds a BOS, in which an unmerged byte's id is its value."""
    printable = {*range(33, 127), *range(161, 173), *range(174, 256)}
    others = iter(range(256, 512))
    tokens = [chr(byte if byte in printable else next(others)) for byte in range(256)]
    tokens += ["<s>", "</s>", *map("".join, _MERGES)]
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    single = [{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    settings = {
        "version": "1.0",
        "added_tokens": [{"id": number, "content": tokens[number], **flags} for number in (BOS, EOS)],
        "normalizer": None,
        "pre_tokenizer": byte_level,
        "post_processor": {
            "type": "TemplateProcessing",
            "single": single,
            "pair": [*single, {"Sequence": {"id": "B", "type_id": 1}}],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [BOS], "tokens": ["<s>"]}},
        },
        "decoder": byte_level,
        "model": {
            "type": "BPE",
            "dropout": changes.pop("dropout", None),
            "vocab": {token: number for number, token in enumerate(tokens)},
            "merges": _MERGES,
        },
    }
    folder.mkdir(exist_ok=True)
    (folder / "tokenizer.json").write_text(json.dumps(settings | changes))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": {"content": "</s>"}}))
    return folder


def tokenize(context, **args):
    if "tokenizer" not in args:
        args["tokenizer"] = str(write_tokenizer(context.base / "tokenizer"))
    return Transform.build(Bound(Component(type="Tokenize", args=args), context))


def problems(count):
    return [
        {
            "question": f"What is {n} times {'1' * (n * 7 % 23 + 1)}?",
            "answer": f"the sum in{' a' * (n * 5 % 31)} is {n}",
        }
        for n in range(count)
    ]


class Documents(Source):
    def __init__(self, samples):
        self.samples, self.reads = samples, 0
        self.fingerprint = self.version = hashing.digest(samples)

    def __len__(self):
        return len(self.samples)

    def read(self, index):
        self.reads += 1
        return self.samples[index]

    def locate(self, index):
        return f"line {index + 1}"
