"""Turns a `path` argument into files: a list, brace patterns, globs, folders and URLs."""

import fnmatch
import itertools
import os
import re
from collections.abc import Iterator
from typing import Annotated

import braceexpand
import numpy as np
from pydantic import Field

from dataservice import limits
from dataservice.config.context import is_url
from dataservice.sources.file import MISSING, is_hidden, join
from dataservice.sources.listing import Listing, pack
from dataservice.sources.storage import Storage
from dataservice_client.errors import ConfigError

FILES = 1 << 20

_Pattern = Annotated[str, Field(min_length=1, max_length=4096)]
Paths = _Pattern | Annotated[list[_Pattern], Field(min_length=1, max_length=FILES)]

_WILDCARD = re.compile(r"[*?[]")
_RANGE = re.compile(r"\{(-?\d+)\.\.(-?\d+)(?:\.\.-?\d+)?\}")
_EXPANDED_BYTES = 256 << 20


def find(storage: Storage, paths: Paths, suffixes: tuple[str, ...]) -> Listing:
    """Return the files in the order given, each pattern's sorted by name, relative to the folder that holds them all.

    A folder stands for the files under it that end in one of `suffixes`.
    """
    return described(storage, expand(storage, paths, suffixes))


def described(storage: Storage, found: list[str]) -> Listing:
    levels = zip(*(folder.split("/") for folder in set(map(_folder, found))), strict=False)
    root = "".join(f"{names[0]}/" for names in itertools.takewhile(lambda names: len(set(names)) == 1, levels))
    if any(map(is_url, found)) and not re.match(r"\w+://[^/]+/", root):
        root = ""  # Not all in one bucket.
    listing = Listing.of(storage, root.rstrip("/") or "/", pack([path[len(root) :] for path in found]))
    for row in np.flatnonzero(listing.stats[:, 0] == MISSING):
        raise ConfigError(f"{found[row]} does not exist or is not a regular file")
    return listing


def expand(storage: Storage, paths: Paths, suffixes: tuple[str, ...]) -> list[str]:
    """Return the paths that `find` would describe. One that is no pattern is returned even if nothing is there."""
    found: list[str] = []
    for written in [paths] if isinstance(paths, str) else paths:
        whole = storage.context.resolve(written)
        patterns = [whole] if os.path.lexists(whole) else [storage.context.resolve(one) for one in _braces(written)]
        for pattern in patterns:
            matches = _matches(storage, pattern, suffixes, may_be_folder=len(patterns) <= 16)
            if not matches:
                kind = "matches no file" if _WILDCARD.search(pattern) else f"holds no {' or '.join(suffixes)} file"
                raise ConfigError(f"{pattern} {kind}")
            found += matches
            limits.check("the number of files", len(found), FILES)
    return found


def _folder(path: str) -> str:
    return (path.partition("?")[0] if path.startswith("http") else path).rpartition("/")[0]


def _braces(pattern: str) -> list[str]:
    if "{" not in pattern:
        return [pattern]
    # Bounded beforehand, because the library builds every range in full before it yields anything.
    limits.check(f"the number of braces in {pattern!r}", pattern.count("{"), 8)
    for first, last in _RANGE.findall(pattern):
        limits.check(f"the length of the range in {pattern!r}", abs(int(last) - int(first)) + 1, FILES)
    most = 1
    for group in pattern.split("{")[1:]:
        ends = _RANGE.match("{" + group)
        most *= (abs(int(ends[2]) - int(ends[1])) + 1 if ends else 52 if ".." in group else 1) + group.count(",")
    limits.check(f"the number of files in {pattern!r}", most, min(FILES, _EXPANDED_BYTES // len(pattern)))
    try:
        return list(braceexpand.braceexpand(pattern, escape=False))
    except braceexpand.UnbalancedBracesError:
        raise ConfigError(f"the braces in {pattern!r} do not pair up") from None


def _matches(storage: Storage, pattern: str, suffixes: tuple[str, ...], *, may_be_folder: bool) -> list[str]:
    if pattern.startswith(("http://", "https://")):
        return [pattern]
    if not is_url(pattern):
        if os.path.isdir(pattern):
            return [file.path for file in Listing.walk(storage, pattern, suffixes)[0].files()]
        if os.path.lexists(pattern) or not _WILDCARD.search(pattern):
            return [pattern]
    elif not _WILDCARD.search(pattern):
        if not may_be_folder or pattern.lower().endswith(suffixes) or storage.stat(pattern).size != MISSING:
            return [pattern]
        return [file.path for file in Listing.walk(storage, pattern, suffixes)[0].files()] or [pattern]
    parts = pattern.split("/")
    fixed = next(at for at, part in enumerate(parts) if _is_wild(parts[: at + 1]) or at == len(parts) - 1)
    root, rest = "/".join(parts[:fixed]) or "/", parts[fixed:]
    if not is_url(pattern) and "**" not in rest:
        return sorted(_glob(storage, root, rest))
    if not is_url(pattern) and not os.path.isdir(root):
        return []
    paths = [file.path for file in Listing.walk(storage, root, ("",))[0].files()]
    return sorted(path for path in paths if _fits(path.split("/")[fixed:], rest))


def _is_wild(parts: list[str]) -> bool:
    """A folder may really be called `run [2]`."""
    return bool(_WILDCARD.search(parts[-1])) and not os.path.lexists("/".join(parts))


def _glob(storage: Storage, folder: str, parts: list[str]) -> Iterator[str]:
    """Unlike the standard glob, this asks before it looks into each folder."""
    storage.allow(folder)
    if not os.path.isdir(folder):
        return
    for name in os.listdir(folder):
        if name == parts[0] or (fnmatch.fnmatchcase(name, parts[0]) and not is_hidden(name)):
            if parts[1:]:
                yield from _glob(storage, join(folder, name), parts[1:])
            elif not os.path.isdir(join(folder, name)):
                yield join(folder, name)


def _fits(names: list[str], parts: list[str]) -> bool:
    """Whether a path matches a pattern in which `**` stands for any number of folders."""
    reached = {0}
    for part in parts:
        if part == "**":
            reached = set(range(min(reached), len(names) + 1))
        else:
            reached = {at + 1 for at in reached if at < len(names) and fnmatch.fnmatchcase(names[at], part)}
        if not reached:
            return False
    return len(names) in reached
