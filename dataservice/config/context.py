"""Where a spec came from, and so what it may touch."""

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from dataservice.config.code import Code
from dataservice.config.specs import Component
from dataservice_client.errors import AccessDenied, ConfigError


def default_state_dir() -> Path:
    if chosen := os.environ.get("DATASERVICE_STATE_DIR"):
        return Path(chosen).absolute()
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state") / "dataservice"


def is_url(path: str) -> bool:
    return "://" in path


class _Progress:
    """Long work says how far it is here; the process that runs it decides who listens."""

    listener: Callable[[str, int, int | None], None] | None = None

    def __call__(self, what: str, done: int, total: int | None = None) -> None:
        if self.listener:
            self.listener(what, done, total)


progress = _Progress()


@dataclass(frozen=True)
class Context:
    """Given to every built-in component whose constructor has a `context` parameter.

    The operator's config is `trusted`: it may name any code and any path. A request may name only built-in and
    registered components, and only paths and URLs under `roots`.
    """

    state_dir: Path
    base: Path = field(default_factory=Path.cwd)
    trusted: bool = True
    roots: tuple[str, ...] = ()
    private: tuple[Path, ...] = ()
    code: Code = field(default_factory=Code)
    components: Mapping[str, Component] = field(default_factory=dict)
    datasets: Mapping[str, "Bound"] = field(default_factory=dict)

    def resolve(self, path: str | os.PathLike[str], base: str | Path | None = None) -> str:
        """Return `path` as an absolute path or a URL, or refuse it. Relative paths start at `base` or the config."""
        path, base = os.fspath(path), os.fspath(base or self.base)
        if "\0" in path:
            raise ConfigError(f"the path {path!r} holds a NUL character")
        if not is_url(path):
            path = os.path.expanduser(path) if self.trusted else path
            path = f"{base.rstrip('/')}/{path}" if is_url(base) else os.path.abspath(os.path.join(base, path))
        if not self.trusted and not self._allows(path):
            hint = (
                "it is private to the server, or outside every --data-root"
                if self.roots
                else "the server was started with no --data-root"
            )
            raise AccessDenied(f"a request may not read {path!r}: {hint}")
        return path

    def _allows(self, path: str) -> bool:
        if is_url(path):
            inside = any(f"{path}/".startswith(root.rstrip("/") + "/") for root in self.roots if is_url(root))
            # URL parsers drop tabs and newlines, and some servers unquote twice or end a segment at a semicolon.
            plain = unquote(unquote(path))
            return inside and ".." not in re.split(r"[/\\?#;]", re.sub(r"[\x00-\x20]", "", plain))
        real = Path(os.path.realpath(path))
        if real.is_relative_to("/proc"):  # The server's environment, and with it the token, lies there.
            return False
        if any(real.is_relative_to(os.path.realpath(folder)) for folder in (self.state_dir, *self.private)):
            return False
        return any(real.is_relative_to(os.path.realpath(root)) for root in self.roots if not is_url(root))


@dataclass(frozen=True)
class Bound:
    """A component with the context of whoever wrote it."""

    component: Component
    context: Context

    def identity(self) -> Any:
        return [self.component.type, self.component.args]
