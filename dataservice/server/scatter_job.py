"""Turns one slice_scatter request into its reply, in the calling thread or in a process of its own.

Python's JSON parser and writer hold the GIL, which would stall every stream of the server. So large JSON goes to
a child process, which also takes with it the millions of objects that parsing makes.
"""

import contextlib
import json
import reprlib
import subprocess
import sys
from typing import Any, NamedTuple

import numpy as np

from dataservice import limits, ops
from dataservice_client import array_json, errors, wire
from dataservice_client.errors import ConfigError, DataServiceError, ProtocolError, WorkerError
from dataservice_client.scatter_arguments import PADDLE, TORCH, bind

Reply = list[bytes | memoryview]

_HEADER_BYTES = 1 << 16
_JSON_ELEMENTS = limits.JSON_BODY_BYTES // 2  # What the largest JSON request can hold.
_SMALL_JSON_BYTES = 1 << 20
_SMALL_BINARY_BYTES = 1 << 18
_REFUSED = 3


class Job(NamedTuple):
    binary_request: bool
    binary_reply: bool
    query: list[tuple[str, str]]


def run(job: Job, body: bytearray) -> Reply:
    """Return the reply's bytes, which may be views of `body`. Changes `body`."""
    if job.binary_request:
        is_small = job.binary_reply or len(body) <= _SMALL_BINARY_BYTES
    else:
        is_small = len(body) <= _SMALL_JSON_BYTES
    return _answer(job, body) if is_small else _answer_in_child(job, body)


def _answer(job: Job, body: bytearray) -> Reply:
    given, texts = _read_safetensors(body) if job.binary_request else (_read_json(body), {})
    for name, text in job.query:
        texts.setdefault(name, []).append(text)
    for name, parts in texts.items():
        if name in given:
            raise ConfigError(f"{reprlib.repr(name)} is given twice")
        given[name] = _from_text(name, parts)
    call = bind((), given)
    x, value = (array_json.parse(call[at], call.names[at], limits.ARRAY_BYTES) for at in (0, 1))
    for array, name in zip((x, value), call.names, strict=False):
        array_json.check_size(array.shape, array.dtype, name, limits.ARRAY_BYTES)
    if not job.binary_reply:
        limits.check("the number of elements in a JSON reply", x.size, _JSON_ELEMENTS)
    elif x.dtype not in wire.CODES:
        raise ConfigError(f"safetensors cannot hold {x.dtype}; accept application/json")
    ops.assign(call._replace(x=x, value=value))
    if job.binary_reply:
        return [wire.lay_out({"out": x}, {})[0], x.reshape(-1).view(np.uint8).data]
    return list(array_json.write(x))


def _read_json(body: bytearray) -> dict[str, Any]:
    from dataservice.server.bodies import parse_json  # It loads FastAPI, which a child need not always wait for.

    given = parse_json(bytes(body))
    if not isinstance(given, dict):
        raise ConfigError(f"the body must be a JSON object with x and value, not {reprlib.repr(given)}")
    return given


def _read_safetensors(body: bytearray) -> tuple[dict[str, Any], dict[str, list[str]]]:
    declared = int.from_bytes(body[:8], "little")
    if 8 + declared > len(body):
        raise ProtocolError(f"the body is not a safetensors file: it has {len(body)} bytes, and its header {declared}")
    limits.check("the size of the safetensors header", declared, _HEADER_BYTES)
    tensors, metadata = wire.load(body)
    # The safetensors writers of torch and others add `format` by themselves.
    return tensors, {name: [text] for name, text in metadata.items() if name != "format"}


def _from_text(name: str, parts: list[str]) -> Any:
    """Read an argument from the query or the metadata. A list may be `[0,1]`, `0,1` or the name repeated."""
    if name not in PADDLE[2:] + TORCH[2:]:
        raise ConfigError(
            f"unknown parameter {reprlib.repr(name)}; give {', '.join(PADDLE[2:])} or {', '.join(TORCH[2:])}"
        )
    text = ",".join(parts).strip()
    try:
        return json.loads(f"[{text}]" if name in PADDLE and not text.startswith("[") else text)
    except (ValueError, RecursionError):
        raise ConfigError(f"{name} must be given once, as JSON integers or null, not {reprlib.repr(text)}") from None


def _answer_in_child(job: Job, body: bytearray) -> Reply:
    command = [sys.executable, "-P", "-m", __name__]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        assert child.stdin and child.stdout
        # The child reads everything before it writes, so neither side can wait for the other.
        with contextlib.suppress(BrokenPipeError), child.stdin:
            child.stdin.write(json.dumps(job).encode() + b"\n")
            child.stdin.write(body)
        output = child.stdout.read()
    if child.returncode == _REFUSED:
        raise errors.from_json(json.loads(output))
    if child.returncode:
        raise WorkerError(f"the process that converts JSON ended with status {child.returncode}; try safetensors")
    return [output]


def _main() -> None:
    job = Job(*json.loads(sys.stdin.buffer.readline()))
    try:
        sys.stdout.buffer.writelines(_answer(job, bytearray(sys.stdin.buffer.read())))
    except MemoryError:
        refusal: DataServiceError = errors.LimitExceeded("the JSON needs more memory than is allowed; use safetensors")
    except DataServiceError as error:
        refusal = error
    else:
        return
    print(json.dumps(refusal.to_json()))
    sys.exit(_REFUSED)


if __name__ == "__main__":
    _main()
