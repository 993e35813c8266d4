"""The client of dataservice: an ordinary iterable loader whose batches come from a server."""

from .errors import (
    AccessDenied,
    CollateError,
    ConfigError,
    Conflict,
    DataServiceError,
    DatasetChanged,
    DecodeError,
    LimitExceeded,
    NotFound,
    ProtocolError,
    SampleError,
    StateMismatch,
    StorageError,
    Timeout,
    Unauthorized,
    Unavailable,
    WorkerError,
)
from .iteration import BatchInfo
from .loader import DataLoaderClient
from .scatter import slice_scatter
from .stats import Stats

__all__ = [
    "AccessDenied",
    "BatchInfo",
    "CollateError",
    "ConfigError",
    "Conflict",
    "DataLoaderClient",
    "DataServiceError",
    "DatasetChanged",
    "DecodeError",
    "LimitExceeded",
    "NotFound",
    "ProtocolError",
    "SampleError",
    "StateMismatch",
    "Stats",
    "StorageError",
    "Timeout",
    "Unauthorized",
    "Unavailable",
    "WorkerError",
    "slice_scatter",
]
