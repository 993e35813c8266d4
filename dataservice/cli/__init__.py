"""The `dataservice` command."""

import sys

import click

from dataservice.cli.bench import bench
from dataservice.cli.check import check
from dataservice.cli.preview import preview
from dataservice.cli.scale import scale
from dataservice.cli.serve import serve
from dataservice.cli.status import status
from dataservice.cli.terminal import printable
from dataservice_client.errors import DataServiceError


@click.group(
    commands=[serve, check, preview, bench, status, scale],
    context_settings={"help_option_names": ["-h", "--help"], "show_default": True},
)
@click.version_option(package_name="dataservice")
def commands() -> None:
    """Streams prefetched, collated, rank-sharded batches to training jobs."""


def main() -> None:
    try:
        sys.exit(commands(prog_name="dataservice", standalone_mode=False))
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
    except click.Abort:
        sys.exit(130)
    except click.ClickException as error:
        _complain(error.format_message())
    except DataServiceError as error:
        _complain(error.message)
    except OSError as error:
        _complain(str(error))
    sys.exit(2)


def _complain(text: str) -> None:
    click.echo(f"error: {printable(text)}", err=True)
