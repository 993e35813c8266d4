"""`dataservice check`."""

import sys
from typing import Any

import click

from dataservice.cli import options, terminal
from dataservice.cli.terminal import plural


@click.command()
@options.target
@click.argument("name", required=False)
@click.option("--limit", type=click.IntRange(1), help="Read only the first so many samples of each dataset.")
@options.workers
@options.state_dir
@options.overrides
@terminal.as_json
def check(name: str | None, limit: int | None, as_json: bool, **flags: Any) -> None:
    """Read every sample, and list each bad one. Exits with 1 if there is any.

    Every dataset is read, or only NAME. If that is a loader, its transforms run too.
    """
    from dataservice.cli import local, reading

    with local.local_service({**flags, "cache_size": 0}) as (service, advance):
        first = local.chosen(service, name)
        if not name:  # A loader may have its dataset's name.
            service.catalog.loaders.clear()
        names = [first] if name else list(service.loaded.config.datasets)

        async def read() -> list[dict[str, Any]]:
            return [await reading.check(service, each, limit, advance) for each in names]

        results = local.with_workers(service, read)
    ok = not any(result["bad"] for result in results)
    if as_json:
        terminal.say_json({"ok": ok, "checked": results})
    else:
        for result in results:
            bad = f"{len(result['bad']):,} bad" if result["bad"] else "all good"
            summary = f"{result['name']}: {plural(result['samples'], 'sample')} read, {bad}"
            terminal.say(*map(_line, result["bad"]), summary)
    sys.exit(0 if ok else 1)


def _line(failure: dict[str, Any]) -> str:
    file, detail = failure.get("file"), str(failure["detail"])
    return f"{detail} ({file})" if file and file not in detail else detail
