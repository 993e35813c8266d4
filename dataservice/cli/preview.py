"""`dataservice preview`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from dataservice.cli import options, terminal
from dataservice.cli.terminal import plural

if TYPE_CHECKING:
    from dataservice.server.replies import BatchPreview

_COUNT = click.IntRange(0, (1 << 40) - 1)
_WITHOUT_URLS: Any = {"pictures": {"__all__": {"url"}}}


@click.command()
@options.target
@click.argument("name", required=False)
@click.option("-o", "--output", default="preview.png", type=click.Path(dir_okay=False, path_type=Path), help="The PNG.")
@click.option("--epoch", default=0, type=_COUNT)
@click.option("--step", default=0, type=_COUNT)
@click.option("--rank", default=0, type=_COUNT)
@click.option("--world-size", default=1, type=click.IntRange(1))
@click.option("--batch-size", type=click.IntRange(1), help="[default: the loader's]")
@click.option("--start", default=0, type=_COUNT, help="The first row of the batch to draw.")
@click.option("--limit", default=32, type=click.IntRange(1, 64), help="How many rows to draw.")
@click.option("--side", default=224, type=click.IntRange(32, 1024), help="Of each picture, in pixels.")
@options.state_dir
@options.overrides
@terminal.as_json
def preview(name: str | None, output: Path, step: int, as_json: bool, **flags: Any) -> None:
    """Draw one batch as a contact sheet, each row beside its original.

    NAME is a loader, by default the first, or a dataset, whose samples are drawn as they are.
    """
    from dataservice.cli import local
    from dataservice.cli.sheet import contact_sheet
    from dataservice.config.specs import parse
    from dataservice.server import previews

    if output.suffix.lower() != ".png" or not output.parent.is_dir():
        raise click.BadParameter(f"{str(output)!r} must end in .png, in a folder that exists", param_hint="--output")
    selection = parse(previews.Selection, {field: flags.pop(field) for field in previews.Selection.model_fields})
    with local.local_service({**flags, "cache_size": 0, "workers": 1}) as (service, advance):
        loader = local.chosen(service, name)

        async def draw() -> "BatchPreview":
            await local.opened(service, service.catalog.loader(loader).spec.dataset, advance)
            advance(f"{loader}: making the batch", 0, None)
            return await previews.preview(service, loader, step, selection)

        batch = local.with_workers(service, draw)
    contact_sheet(batch, selection.side).save(output, "PNG", compress_level=3)
    if as_json:
        rows = {"__all__": {"original": _WITHOUT_URLS, "result": _WITHOUT_URLS}}
        terminal.say_json({"output": str(output), **batch.model_dump(exclude={"rows": rows})})
        return
    drawn = f"{len(batch.rows)} of {plural(batch.size, 'row')} of {loader}, epoch {batch.epoch}, step {step}"
    terminal.say(*(f"skipped {failure.detail}" for failure in batch.skipped), f"Wrote {output}: {drawn}")
