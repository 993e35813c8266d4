"""The stated limits on input. Each is above real use, and docs/reliability.md lists them."""

from dataservice_client.errors import LimitExceeded

JSON_BODY_BYTES = 64 << 20
BINARY_BODY_BYTES = 1 << 30
HEADER_BYTES = 64 << 10
JSON_DEPTH = 64
JSON_VALUES = 1 << 24
JSON_CONTAINERS = 1 << 20
ARRAY_BYTES = 1 << 30
IMAGE_PIXELS = 1 << 28
OUTPUT_SIDE = 16_384
BATCH_BYTES = 2 << 30
BATCH_SIZE = 1 << 20
TRANSFORMS = 64
WORLD_SIZE = 1 << 20
STREAMS = 1024
WORKERS = 1024


def check(what: str, value: float, limit: int) -> None:
    if value > limit:
        raise LimitExceeded(f"{what} is {value}; the limit is {limit}")
