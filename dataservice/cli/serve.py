"""`dataservice serve`."""

import contextlib
import socket
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from dataservice import limits, logs
from dataservice.cli import options
from dataservice.cli.options import FILE, FOLDER, Root, Size, flag
from dataservice_client.addresses import MAX_REPLICAS

if TYPE_CHECKING:
    from dataservice.server.access import Tokens
    from dataservice.server.service import Service
    from dataservice.server.settings import Settings

REPLICAS = click.IntRange(1, MAX_REPLICAS)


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
@flag("--public-url", help="Where clients reach this server, if a container or a proxy makes that differ.")
@flag("--peers-file", type=click.Path(dir_okay=False, path_type=Path), help="All replicas' URLs, for clients to learn.")
@flag("--ray", metavar="ADDRESS", help="Run replicas on this Ray cluster, such as `auto`, and none here.")
@flag("--replicas", type=REPLICAS, help="How many, with --ray. `dataservice scale` changes it.  [default: 1]")
@options.overrides
@flag("--reload", is_flag=True, help="Pick up edits to the config and your code, for new streams.")
@flag("--log-level", default="warning", type=click.Choice(["debug", "info", "warning", "error"]))
def serve(
    log_level: str, public_url: str | None, peers_file: Path | None, ray: str | None, replicas: int | None, **flags: Any
) -> None:
    """Serve a config, a folder of images, or with no argument a small demo.

    Every flag is also a variable: --cache-size is DATASERVICE_CACHE_SIZE.
    """
    from dataservice.server.settings import Settings

    logs.configure(log_level)
    settings = Settings(**{name: value for name, value in flags.items() if value is not None})
    if ray and (settings.reload or peers_file or public_url):
        raise click.UsageError("--reload, --peers-file and --public-url are for one server, and do not go with --ray")
    if ray:
        _serve_on_ray(settings, ray, replicas or 1, log_level)
    elif replicas:
        raise click.UsageError("--replicas needs --ray; without Ray, start each replica and give clients all the URLs")
    else:
        _serve_here(settings, public_url, peers_file)


def _serve_here(settings: "Settings", public_url: str | None, peers_file: Path | None) -> None:
    from dataservice.server.running import run
    from dataservice.server.service import Service

    service = Service(settings)

    def url() -> str:
        return public_url or _url(settings, service.port)

    if peers_file:
        # Never empty: a client keeps asking for peers only where the server names some.
        service.peers = lambda: _listed(peers_file) or [url()]
    _show_new_token(service.tokens, settings)
    run(service, lambda: click.echo(_welcome(service, url())))


def _listed(peers_file: Path) -> list[str]:
    with contextlib.suppress(OSError):
        return peers_file.read_text(errors="replace").split()[:MAX_REPLICAS]
    return []


def _serve_on_ray(settings: "Settings", address: str, replicas: int, log_level: str) -> None:
    from dataservice.cluster import fleet
    from dataservice.config import files
    from dataservice.server.access import Tokens

    loaded = files.load(settings.target, settings.overrides)
    tokens = Tokens.of(replace(settings, host="0.0.0.0"))  # The nodes' addresses are seldom loopback.
    _show_new_token(tokens, settings)
    source = click.get_current_context().get_parameter_source
    given = {name: value for name, value in vars(settings).items() if source(name) is not ParameterSource.DEFAULT}
    given |= {"port": settings.port, "token": tokens.admin, "log_level": log_level}

    def welcome(urls: list[str]) -> None:
        names = [*loaded.config.loaders, *loaded.config.datasets]
        click.echo("\n".join([f"dataservice is ready at {urls[0]}", *_examples(urls[0], names, token=True)]))

    fleet.run(address, replicas, loaded, given, click.echo, welcome)


def _show_new_token(tokens: "Tokens", settings: "Settings") -> None:
    if tokens.generated:
        click.echo(f"Made a token, shown this once and kept in {settings.state_dir / 'token'}:")
        click.echo(f"  export DATASERVICE_TOKEN={tokens.admin}")


def _url(settings: "Settings", port: int) -> str:
    host = socket.gethostname() if settings.host in ("0.0.0.0", "::") else settings.host
    return f"{'https' if settings.tls_cert else 'http'}://{f'[{host}]' if ':' in host else host}:{port}"


def _welcome(service: "Service", url: str) -> str:
    catalog = service.catalog
    lines = [f"dataservice is ready at {url}"]
    for name, entry in catalog.datasets.items():
        if entry.current:
            lines.append(f"  dataset {name}" + (f": {entry.current.length:,} samples" if entry.current.length else ""))
    usable = [name for name, entry in catalog.loaders.items() if catalog.datasets.get(entry.spec.dataset)]
    lines += [f"  loader {name}" for name in usable]
    return "\n".join(lines + _examples(url, [*usable, *catalog.datasets], token=bool(service.tokens.admin)))


def _examples(url: str, names: Sequence[str], *, token: bool) -> list[str]:
    if not names:
        return []
    header = ' -H "Authorization: Bearer $DATASERVICE_TOKEN"' if token else ""
    return [
        "In Python:",
        "  from dataservice_client import DataLoaderClient; "
        f'batch = next(iter(DataLoaderClient("{url}", "{names[0]}")))',
        "In a shell:",
        f"  curl -sS{header} -o batch.safetensors {url}/loaders/{names[0]}/batches/0",
    ]
