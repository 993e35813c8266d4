"""The `dataservice` command."""

import sys

import click

from dataservice.cli.serve import serve
from dataservice_client.errors import DataServiceError


@click.group(context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.version_option(package_name="dataservice")
def commands() -> None:
    """Streams prefetched, collated, rank-sharded batches to training jobs."""


commands.add_command(serve)


def main() -> None:
    try:
        commands(prog_name="dataservice")
    except (DataServiceError, OSError) as error:
        text = error.message if isinstance(error, DataServiceError) else str(error)
        click.echo("error: " + "".join(c if c.isprintable() else repr(c)[1:-1] for c in text), err=True)
        sys.exit(2)
