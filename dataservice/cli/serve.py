"""`dataservice serve`."""

import socket
from typing import TYPE_CHECKING, Any

import click

from dataservice import limits, logs
from dataservice.cli import options
from dataservice.cli.options import FILE, FOLDER, Root, Size, flag

if TYPE_CHECKING:
    from dataservice.server.service import Service


@click.command()
@options.target
@flag("--host", default="127.0.0.1", help="Any address but loopback needs a token; one is made if none is set.")
@flag("--port", default=8000, type=click.IntRange(0, 65535), help="0 takes a free one.")
@options.workers
@flag("--memory", type=Size(), help="For the cache and waiting batches together.  [default: half of the limit]")
@options.cache_size
@flag("--cache-dir", type=FOLDER, help="Keep the sample cache on this disk, across restarts.")
@options.state_dir
@flag("--data-root", "data_roots", multiple=True, type=Root(), help="Where requests may name data. May be repeated.")
@flag("--token", help="The admin token.")
@flag("--read-token", help="A token that may read, but not register or resize.")
@flag("--tls-cert", type=FILE, help="Serve HTTPS with this PEM certificate chain.")
@flag("--tls-key", type=FILE, help="Its private key, if that is in another file.")
@flag("--max-streams", default=limits.STREAMS, type=click.IntRange(1, 8192), help="More get 503.")
@flag("--replica-name", help="Decides which samples this replica caches.  [default: from host name and port]")
@options.overrides
@flag("--reload", is_flag=True, help="Pick up edits to the config and your code, for new streams.")
@flag("--log-level", default="warning", type=click.Choice(["debug", "info", "warning", "error"]))
def serve(log_level: str, **flags: Any) -> None:
    """Serve a config, a folder of images, or with no argument a small demo.

    Every flag is also a variable: --cache-size is DATASERVICE_CACHE_SIZE.
    """
    from dataservice.server.running import run
    from dataservice.server.service import Service
    from dataservice.server.settings import Settings

    logs.configure(log_level)
    settings = Settings(**{name: value for name, value in flags.items() if value is not None})
    service = Service(settings)
    if service.tokens.generated:
        click.echo(f"Made a token, shown this once and kept in {settings.state_dir / 'token'}:")
        click.echo(f"  export DATASERVICE_TOKEN={service.tokens.admin}")
    run(service, lambda: click.echo(_welcome(service)))


def _welcome(service: "Service") -> str:
    settings, catalog = service.settings, service.catalog
    host = socket.gethostname() if settings.host in ("0.0.0.0", "::") else settings.host
    url = f"{'https' if settings.tls_cert else 'http'}://{f'[{host}]' if ':' in host else host}:{service.port}"
    lines = [f"dataservice is ready at {url}"]
    for name, entry in catalog.datasets.items():
        if entry.current:
            lines.append(f"  dataset {name}" + (f": {entry.current.length:,} samples" if entry.current.length else ""))
    usable = [name for name, entry in catalog.loaders.items() if catalog.datasets.get(entry.spec.dataset)]
    lines += [f"  loader {name}" for name in usable]
    for name in [*usable, *catalog.datasets][:1]:
        header = ' -H "Authorization: Bearer $DATASERVICE_TOKEN"' if service.tokens.admin else ""
        lines += [
            "In Python:",
            "  from dataservice_client import DataLoaderClient; "
            f'batch = next(iter(DataLoaderClient("{url}", "{name}")))',
            "In a shell:",
            f"  curl -sS{header} -o batch.safetensors {url}/loaders/{name}/batches/0",
        ]
    return "\n".join(lines)
