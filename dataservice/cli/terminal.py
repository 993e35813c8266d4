"""What the commands print: users' names made harmless, JSON, and progress bars."""

import contextlib
import json
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import click

Advance = Callable[[str, float, float | None], None]
"""Takes what is being done, how much is done, and the total if it is known."""

as_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON object, for programs.")


def printable(text: str) -> str:
    """Escape control characters, so that a file's name can neither start a line nor command the terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def say(*lines: str) -> None:
    click.echo("\n".join(map(printable, lines)))


def say_json(value: Any) -> None:
    click.echo(json.dumps(value, indent=2))


def plural(number: int, word: str) -> str:
    return f"{number:,} {word}" + ("" if number == 1 else "es" if word.endswith(("ch", "s")) else "s")


def size(count: float) -> str:
    from pydantic import ByteSize

    return ByteSize(count).human_readable(separator=" ")


def shares(split: Mapping[str, float]) -> str:
    total = sum(split.values()) or 1.0
    return ", ".join(f"{name} {seconds / total:.0%}" for name, seconds in split.items())


@contextlib.contextmanager
def progress_bar() -> Iterator[Advance]:
    """Show a bar on stderr, if that is a terminal."""
    if not sys.stderr.isatty():
        yield lambda *_: None
        return
    from rich import progress
    from rich.console import Console

    columns = progress.TextColumn("{task.description}", markup=False), progress.BarColumn()
    timing = progress.TaskProgressColumn(), progress.TimeRemainingColumn()
    # No thread of its own: workers are forked meanwhile, and would inherit its lock on stderr.
    quiet = {"auto_refresh": False, "redirect_stdout": False, "redirect_stderr": False, "transient": True}
    with progress.Progress(*columns, *timing, console=Console(stderr=True), **quiet) as bar:  # type: ignore[arg-type]
        task, drawn_at = bar.add_task("starting", total=None), 0.0

        def advance(what: str, done: float, total: float | None) -> None:
            nonlocal task, drawn_at
            if bar.tasks[0].total != total:
                bar.remove_task(task)
                task, drawn_at = bar.add_task("", total=total), 0.0
            if bar.get_time() - drawn_at > 0.1:
                drawn_at = bar.get_time()
                bar.update(task, description=printable(what), completed=done, refresh=True)

        yield advance
