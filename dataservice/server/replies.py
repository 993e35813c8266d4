"""The typed replies of the JSON routes."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, model_validator

from dataservice.config.specs import Component, LoaderSpec
from dataservice_client import wire


def _encodable(value: Any) -> Any:
    if isinstance(value, str):
        return value if value.isascii() else value.encode(errors="backslashreplace").decode()
    if isinstance(value, dict):
        return {_encodable(name): _encodable(item) for name, item in value.items()}
    return [_encodable(item) for item in value] if isinstance(value, list) else value


class _Quoting(BaseModel):
    """Holds users' file and class names, which need not be valid Unicode."""

    @model_validator(mode="before")
    @classmethod
    def _escape(cls, value: Any) -> Any:
        return _encodable(value)


class Problem(_Quoting):
    """Every refusal. A sample's failure adds `dataset`, `index`, `file` and `traceback`."""

    model_config = ConfigDict(extra="allow")

    error: str = Field(examples=["ConfigError"])
    detail: str


PROBLEMS: dict[int | str, dict[str, Any]] = {
    "4XX": {"model": Problem, "description": "The request is wrong, or not allowed"},
    422: {"model": Problem, "description": "A field is wrong"},
    503: {"model": Problem, "description": "The server is overloaded or stopping; see Retry-After"},
}
BINARY = {wire.MEDIA_TYPE: {"schema": {"type": "string", "format": "binary"}}}


class Health(BaseModel):
    status: Literal["ok"] = "ok"


class Progress(_Quoting):
    what: str
    done: int
    total: int | None


class DatasetInfo(_Quoting):
    name: str
    type: str
    spec: Component | None = Field(description="As registered. Null for the config's own, which may hold secrets.")
    status: Literal["ready", "opening", "failed"]
    length: int | None = None
    fingerprint: str | None = None
    version: str | None = None
    classes: list[str] | None = None
    histogram: dict[str, int] | None = Field(default=None, description="Samples by class, for the 1,000 largest.")
    progress: Progress | None = None
    error: str | None = Field(default=None, description="Why it last failed to open.")


class LoaderInfo(LoaderSpec):
    name: str
    configured: bool = Field(description="Whether it comes from the server's config file.")


class WorkerInfo(BaseModel):
    pid: int
    busy: bool


class PoolInfo(BaseModel):
    name: str
    size: int
    deadline: float
    restarts: int
    workers: list[WorkerInfo]


class StreamInfo(BaseModel):
    id: int
    loader: str
    dataset: str
    transport: str
    rank: int
    world_size: int
    epoch: int
    offset: int
    batches: int
    samples: int
    bytes: int
    seconds: float
    buffered_bytes: int
    lag: int = Field(description="How many steps it is behind the foremost rank of its job.")
    missing_ranks: list[int] = Field(description="The first ranks of its job that have no stream here.")
    split: dict[str, float] = Field(description="Recent seconds: read, decode, transform, queue, network, consumer.")
    bottleneck: str = Field(description="The key of `split` that the verdict is about.")
    verdict: str


class MemoryInfo(BaseModel):
    used: int
    capacity: int


class CacheInfo(MemoryInfo):
    on_disk: bool
    hits: int
    misses: int


class Status(BaseModel):
    version: str
    build: str
    ready: bool
    replica: str
    peers: list[str]
    cache: CacheInfo
    batch_memory: MemoryInfo
    failures: list[Problem] = Field(description="The latest samples that failed.")


class Ticket(BaseModel):
    socket: str | None
    ticket: str


class Argument(BaseModel):
    name: str
    required: bool
    default: Any = None


class SamplerInfo(BaseModel):
    name: str
    description: str
    arguments: list[Argument]


class SamplerPreview(BaseModel):
    indices: list[int] = Field(description="What this rank gets, in order.")
    batches: list[list[int]]
    steps: int | None = Field(description="In a whole epoch; null if endless or unknown.")
    complete: bool = Field(description="Whether `limit` let the whole epoch through.")
    is_shuffled: bool
    is_sharded: bool


class Picture(_Quoting):
    name: str = Field(description="The field that it shows.")
    about: str = Field(description="The field's dtype and shape, and what was done to show it.")
    url: str = Field(description="A JPEG, as a data URL.")


class Text(_Quoting):
    name: str
    text: str


class View(_Quoting):
    """One sample. Boxes, polygons and masks are drawn on the first picture."""

    pictures: list[Picture]
    label: str | None
    texts: list[Text] = Field(description="The other fields.")


class PreviewRow(_Quoting):
    row: int
    index: int
    valid: bool = True
    file: str | None
    original: View | None = Field(description="Null for iterable datasets and packed rows.")
    result: View | None = Field(default=None, description="Null where a dataset is shown by itself.")


class BatchPreview(BaseModel):
    loader: str
    epoch: int = 0
    step: int
    steps: int | None
    rank: int = 0
    world_size: int = 1
    size: int = Field(description="The rows in the whole batch.")
    rows: list[PreviewRow]
    skipped: list[Problem]
