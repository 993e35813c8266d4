"""`dataservice status`."""

import json
from collections.abc import Iterator
from typing import Any

import click

from dataservice.cli import options, terminal
from dataservice.cli.terminal import plural, size
from dataservice_client.errors import ProtocolError

_LATEST_FAILURES = 10


@click.command()
@click.argument("url", default="http://127.0.0.1:8000", envvar="DATASERVICE_URL")
@options.flag("--token", help="An admin or a read token.")
@options.flag("--ca-file", type=options.FILE, help="A private certificate authority to trust.")
@terminal.as_json
def status(url: str, token: str | None, ca_file: Any, as_json: bool) -> None:
    """Show a running server's datasets, workers and streams, and what limits each stream.

    URL defaults to DATASERVICE_URL, or else to http://127.0.0.1:8000.
    """
    from dataservice_client.api import call

    def get(path: str) -> Any:
        return call(url, "GET", f"/{path}", token=token, ca_file=ca_file and str(ca_file), timeout=30).json()

    try:
        found = {**get("status"), **{path: get(path) for path in ("datasets", "loaders", "pools", "streams")}}
        lines = list(_describe(url, found))
    except (json.JSONDecodeError, UnicodeError, KeyError, TypeError) as error:
        raise ProtocolError(f"{url} does not answer as a dataservice server does") from error
    if as_json:
        terminal.say_json(found)
    else:
        terminal.say(*lines)


def _describe(url: str, found: dict[str, Any]) -> Iterator[str]:
    yield f"dataservice {found['version']} at {url}: {'ready' if found['ready'] else 'opening datasets'}"
    cache, memory = found["cache"], found["batch_memory"]
    hits = f", {cache['hits'] / lookups:.0%} hits" if (lookups := cache["hits"] + cache["misses"]) else ""
    yield f"cache: {size(cache['used'])} of {size(cache['capacity'])}{hits}" if cache["capacity"] else "cache: off"
    yield f"memory for batches: {size(memory['used'])} of {size(memory['capacity'])}"
    for dataset in found["datasets"]:
        yield f"dataset {dataset['name']}: {_state(dataset)}"
    for loader in found["loaders"]:
        yield f"loader {loader['name']}: of {loader['dataset']}"
    for pool in found["pools"]:
        workers, busy = plural(len(pool["workers"]), "worker"), sum(worker["busy"] for worker in pool["workers"])
        yield f"pool {pool['name']}: {workers}, {busy} busy, {plural(pool['restarts'], 'restart')}"
    for stream in found["streams"]:
        yield from _stream(stream)
    if not found["streams"]:
        yield "no open streams"
    for detail in list(dict.fromkeys(failure["detail"] for failure in found["failures"]))[-_LATEST_FAILURES:]:
        yield f"failed: {detail}"


def _state(dataset: dict[str, Any]) -> str:
    if progress := dataset["progress"]:
        return f"{progress['what']}, {progress['done']:,}" + (f" of {progress['total']:,}" if progress["total"] else "")
    if dataset["status"] != "ready":
        return ", ".join(filter(None, (dataset["status"], dataset["error"])))
    length = "no length" if dataset["length"] is None else plural(dataset["length"], "sample")
    return f"{length}, version {dataset['version'][:12]}"


def _stream(stream: dict[str, Any]) -> Iterator[str]:
    facts = [f"rank {stream['rank']} of {stream['world_size']}", stream["transport"], f"epoch {stream['epoch']}"]
    facts.append(f"{stream['samples'] / (stream['seconds'] or 1):,.0f} samples/s")
    if stream["lag"]:
        facts.append(f"{plural(stream['lag'], 'step')} behind")
    if stream["missing_ranks"]:
        facts.append(f"not connected: rank {', '.join(map(str, stream['missing_ranks']))}")
    yield f"stream {stream['id']} of {stream['loader']}: {', '.join(facts)}"
    yield f"  {terminal.shares(stream['split'])}"
    yield f"  {stream['verdict']}"
