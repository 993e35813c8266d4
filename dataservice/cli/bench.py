"""`dataservice bench`."""

from typing import Any

import click

from dataservice.cli import options, terminal
from dataservice.cli.terminal import plural
from dataservice_client.errors import ConfigError


@click.command()
@options.target
@click.argument("name", required=False)
@click.option("--seconds", default=10.0, type=click.FloatRange(0.01, 86_400), help="The most to spend on each phase.")
@click.option("--step-time", default=0.0, type=click.FloatRange(0, 3600), help="Seconds that your model takes a batch.")
@click.option("--batch-size", type=click.IntRange(1), help="[default: the loader's]")
@options.workers
@options.cache_size
@options.state_dir
@options.overrides
@terminal.as_json
def bench(
    name: str | None, seconds: float, step_time: float, batch_size: int | None, as_json: bool, **flags: Any
) -> None:
    """Measure a loader's throughput, and name its bottleneck.

    NAME is a loader, by default the first, or a dataset. The first epoch, which fills the cache, is timed apart from
    the later ones.
    """
    from dataservice.cli import local, timing

    if not seconds + step_time > 0:
        raise ConfigError("--seconds and --step-time must be numbers")
    with local.local_service(flags) as (service, advance):
        changes = {"batch_size": batch_size} if batch_size else {}
        loader = local.chosen(service, name)
        found = local.with_workers(
            service, lambda: timing.measure(service, loader, changes, seconds, step_time, advance)
        )
    if not found["phases"][0]["batches"]:
        raise ConfigError(f"{found['loader']!r} gives no batch, so there is nothing to measure")
    if as_json:
        terminal.say_json(found)
        return
    terminal.say(f"{found['loader']}: {plural(found['workers'], 'worker')}, batch size {found['batch_size']}")
    for phase in found["phases"]:
        rate = f"{phase['samples_per_second']:,.0f} samples/s, {terminal.size(phase['bytes_per_second'])}/s"
        hits = "" if phase["cache_hit_rate"] is None else f", {phase['cache_hit_rate']:.0%} from the cache"
        extent = f"{plural(phase['samples'], 'sample')} in {phase['seconds']:.2f} s{hits}"
        terminal.say(f"{phase['name']}: {rate} ({extent})", f"  {terminal.shares(phase['split'])}")
        terminal.say(f"  {phase['verdict']}")
    if not found["phases"][0]["whole_epochs"]:
        terminal.say("The first epoch did not end in time; raise --seconds to measure the later, cached ones.")
