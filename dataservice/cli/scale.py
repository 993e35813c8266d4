"""`dataservice scale`."""

import click

from dataservice.cli.options import flag
from dataservice.cli.serve import REPLICAS


@click.command()
@click.argument("replicas", type=REPLICAS)
@flag("--ray", metavar="ADDRESS", default="auto", help="The Ray cluster.")
@flag("--replica-name", help="As given to `serve`, if it was.")
def scale(replicas: int, ray: str, replica_name: str | None) -> None:
    """Change the number of replicas that `dataservice serve --ray` runs. Jobs go on, with the same bytes."""
    from dataservice.cluster import fleet

    fleet.resize(ray, replica_name, replicas)
    click.echo(f"asked for {replicas} replicas")
