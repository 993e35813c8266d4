"""Keeps the operator's secrets out of what clients are told. Workers are forks, so they know the same secrets."""

import re
from collections.abc import Mapping
from typing import Any

HIDDEN = "***"
_NAME = re.compile(
    r"passw|secret|credential|(api|access|account|private|sas)_?key|(^|(?<!pad|eos|bos|unk|sep|cls)_)(token|auth)$",
    re.IGNORECASE,
)
_IN_URL = re.compile(
    r"(://[^/\s:@]{0,256}:)([^/\s@]+)(?=@)|([?&](?:[\w-]{0,32}(?:signature|token|key|password)|sig)=)([^&\s'\"]+)",
    re.IGNORECASE,
)
_SHORTEST = 6  # Replacing a shorter text wherever it occurs would garble messages.
_known: set[str] = set()


def learn(value: Any, *, secret: bool = False) -> None:
    """Remember the texts in a config or an environment that lie under a name such as `password` or `api_key`."""
    if isinstance(value, Mapping):
        for name, item in value.items():
            learn(item, secret=secret or bool(_NAME.search(str(name))))
    elif isinstance(value, list | tuple):
        for item in value:
            if not isinstance(item, int | float):
                learn(item, secret=secret)
    elif isinstance(value, str) and secret and len(value) >= _SHORTEST:
        _known.add(value)


def scrubbed(value: Any) -> Any:
    """Return JSON without the known secrets, the passwords and signatures in URLs, or texts under a secret's name."""
    if isinstance(value, Mapping):
        return {
            name: HIDDEN if isinstance(item, str) and _NAME.search(str(name)) else scrubbed(item)
            for name, item in value.items()
        }
    if isinstance(value, list) and value and not isinstance(value[0], int | float):
        return [scrubbed(item) for item in value]
    if not isinstance(value, str):
        return value
    for secret in sorted(_known, key=len, reverse=True):
        value = value.replace(secret, HIDDEN)
    return _IN_URL.sub(lambda found: (found[1] or found[3]) + HIDDEN, value)
