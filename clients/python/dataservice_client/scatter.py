"""slice_scatter, computed by a server."""

from typing import Any

from . import api, array_json, exact, wire
from .errors import ProtocolError
from .scatter_arguments import bind
from .wire import Array


def slice_scatter(
    url: str,
    *arguments: Any,
    token: str | None = None,
    ca_file: str | None = None,
    timeout: float | None = 300,
    **keywords: Any,
) -> Array:
    """Return a copy of `x` with one strided region replaced by `value`, as the server at `url` computes it.

    After `url` come Paddle's arguments, `x, value, axes, starts, ends, strides`, or torch's, `input, src, dim=0,
    start=None, end=None, step=1`. Arrays travel as safetensors, or as JSON if one is complex128.
    """
    call = bind(arguments, keywords)
    arrays = {name: exact.to_array(given, name) for name, given in zip(call.names, (call.x, call.value), strict=False)}
    arrays = {name: array.astype(array.dtype.newbyteorder("<"), copy=False) for name, array in arrays.items()}
    columns = [[(axis, part.start, part.stop, part.step)[at] for axis, part in call.slices] for at in range(4)]
    region = {
        name: wire.to_json(column if "axes" in call.names else column[0])
        for name, column in zip(call.names[2:], columns, strict=True)
    }
    if all(array.dtype in wire.CODES for array in arrays.values()):
        media_type, body = wire.MEDIA_TYPE, wire.dump(arrays, {})
    else:
        fields = (b'"%b":%b' % (name.encode(), b"".join(array_json.write(array))) for name, array in arrays.items())
        media_type, body = "application/json", b"{%b}" % b",".join(fields)
    reply = api.call(
        url,
        "POST",
        "/slice_scatter",
        token=token,
        ca_file=ca_file,
        timeout=timeout,
        content=body,
        params=region,
        headers={"Content-Type": media_type, "Accept": media_type},
    )
    try:
        if media_type != wire.MEDIA_TYPE:
            return array_json.parse(reply.json(), "the reply", wire.MAX_FRAME_BYTES)
        return wire.load(reply.content)[0]["out"].copy()
    except (KeyError, ValueError) as error:
        raise ProtocolError(f"{url} did not answer with an array: {error!r}") from error
