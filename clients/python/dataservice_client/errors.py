"""The one exception tree, shared by server and client, and its form on the wire."""

from typing import Any, ClassVar


class DataServiceError(Exception):
    """Base of every error that dataservice raises. `details` holds JSON values."""

    status: ClassVar[int] = 500

    def __init__(self, message: str, **details: Any) -> None:
        super().__init__(message)
        self.message = message
        self.details = details

    def __str__(self) -> str:
        remote = self.details.get("traceback")
        return f"{self.message}\n\nRemote traceback:\n{remote}" if remote else self.message

    def to_json(self) -> dict[str, Any]:
        return {"error": type(self).__name__, "detail": self.message, **self.details}


class ConfigError(DataServiceError, ValueError):
    """A spec, an argument or an input file is wrong."""

    status = 422


class NotFound(DataServiceError):
    """No dataset, loader, pool, sample or step goes by that name or number."""

    status = 404


class Unauthorized(DataServiceError):
    """The token is missing or wrong."""

    status = 401


class AccessDenied(DataServiceError):
    """The request names code, a path, a host or an action that the operator has not allowed."""

    status = 403


class Conflict(DataServiceError):
    """The change would break something that the server holds."""

    status = 409


class LimitExceeded(DataServiceError):
    """The input is past a stated limit."""

    status = 413


class DatasetChanged(DataServiceError):
    """The data is no longer what the stream began with."""

    status = 409


class StateMismatch(DataServiceError, ValueError):
    """A saved state belongs to other data or another order."""

    status = 409


class DecodeError(DataServiceError):
    """One sample's bytes are damaged. `on_error="skip"` may drop it."""

    status = 422


class SampleError(DataServiceError):
    """A sample could not be read or transformed."""

    status = 422

    @property
    def dataset(self) -> str | None:
        return self.details.get("dataset")

    @property
    def index(self) -> int | None:
        return self.details.get("index")

    @property
    def file(self) -> str | None:
        return self.details.get("file")


class CollateError(DataServiceError):
    """Samples could not be joined into a batch."""

    status = 422


class WorkerError(DataServiceError):
    """The same work killed or hung one worker after another."""


class StorageError(DataServiceError):
    """The storage behind a dataset failed, even after retries."""

    status = 424


class Unavailable(DataServiceError):
    """The server is overloaded, stopping or out of reach. Asking again may help."""

    status = 503


class Timeout(DataServiceError, TimeoutError):
    """No batch came within the client's `timeout`."""

    status = 504


class ProtocolError(DataServiceError):
    """The peer sent something that is not a valid frame."""

    status = 400


def from_json(body: dict[str, Any]) -> DataServiceError:
    """Rebuild the error that `to_json` wrote."""
    known = {kind.__name__: kind for kind in DataServiceError.__subclasses__()}
    details = {key: value for key, value in body.items() if key not in ("error", "detail")}
    error = known.get(str(body.get("error")), DataServiceError)(str(body.get("detail")))
    error.details = details
    return error
