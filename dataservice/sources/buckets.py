"""S3, Google Cloud Storage and Azure, through obstore. Endpoints and credentials come from the environment alone."""

import os
import threading
from collections.abc import Iterator
from datetime import timedelta
from typing import Any, ClassVar

from dataservice.config.context import progress
from dataservice.sources.extras import require
from dataservice.sources.file import MISSING, File, stamp_of
from dataservice_client.errors import ConfigError, StorageError

_STORES = {"s3": "S3Store", "gs": "GCSStore", "az": "AzureStore"}
_CREDENTIALS = {
    "s3": "AWS_ACCESS_KEY_ID AWS_WEB_IDENTITY_TOKEN_FILE AWS_CONTAINER_CREDENTIALS_RELATIVE_URI "
    "AWS_CONTAINER_CREDENTIALS_FULL_URI",
    "gs": "GOOGLE_APPLICATION_CREDENTIALS GOOGLE_SERVICE_ACCOUNT GOOGLE_SERVICE_ACCOUNT_PATH "
    "GOOGLE_SERVICE_ACCOUNT_KEY GOOGLE_BEARER_TOKEN",
    "az": "AZURE_STORAGE_ACCOUNT_KEY AZURE_STORAGE_ACCESS_KEY AZURE_STORAGE_MASTER_KEY AZURE_STORAGE_SAS_KEY "
    "AZURE_STORAGE_SAS_TOKEN AZURE_STORAGE_TOKEN AZURE_CLIENT_SECRET AZURE_STORAGE_CLIENT_SECRET "
    "AZURE_FEDERATED_TOKEN_FILE AZURE_USE_AZURE_CLI AZURE_STORAGE_USE_EMULATOR",
}
_ENDPOINTS = {
    "s3": "AWS_ENDPOINT_URL_S3 AWS_ENDPOINT_URL AWS_ENDPOINT",
    "gs": "GOOGLE_BASE_URL",
    "az": "AZURE_STORAGE_ENDPOINT AZURE_ENDPOINT",
}
_MACHINE_CREDENTIALS = "DATASERVICE_MACHINE_CREDENTIALS"
_PREFIXES = ("AWS_", "GOOGLE_", "AZURE_", _MACHINE_CREDENTIALS)

SCHEMES = tuple(_STORES)
RETRIES = 6
FIRST_PAUSE = 0.1
PATIENCE = 20.0


def is_anonymous(scheme: str) -> bool:
    """Left to itself, a client with no credentials asks the cloud's metadata address. The operator must want that."""
    given = any(map(os.environ.get, _CREDENTIALS[scheme].split()))
    return not given and os.environ.get(_MACHINE_CREDENTIALS, "").lower() not in ("1", "true", "yes")


class Buckets:
    first_user: ClassVar[int | None] = None
    """The process in which obstore's threads run."""
    # Never freed: a fork that closed their connections would break them for its parent too.
    _stores: ClassVar[dict[tuple[Any, ...], Any]] = {}

    def __init__(self) -> None:
        self._library = require("obstore.store", "cloud", "object storage")
        self._failures = (require("obstore.exceptions", "cloud", "object storage").BaseError, OSError, ValueError)
        self._settings = frozenset(item for item in os.environ.items() if item[0].startswith(_PREFIXES))
        Buckets.first_user = os.getpid()
        self._lock = threading.Lock()

    def stat(self, url: str) -> File:
        store, key = self._split(url)
        try:
            return _file(url, store.head(key)) if key and not key.endswith("/") else File(url, MISSING, 0)
        except FileNotFoundError:
            return File(url, MISSING, 0)
        except self._failures as error:
            raise _failure(url, error) from error

    def fetch(self, file: File, start: int, length: int) -> bytes:
        store, key = self._split(file.path)
        try:
            reply = store.get(key, options={} if length == file.size else {"range": (start, start + length)})
            same = _file(file.path, reply.meta)[:3] == file[:3]
            data: bytes = reply.bytes().to_bytes() if same else b""
        except FileNotFoundError as error:
            raise file.changed() from error
        except self._failures as error:
            # An object that has shrunk refuses the range.
            if "416" in str(error) and self.stat(file.path)[:3] != file[:3]:
                raise file.changed() from error
            raise _failure(file.path, error) from error
        if len(data) != length:
            raise file.changed()
        return data

    def objects(self, url: str) -> Iterator[File]:
        """Yield every object under a folder, a page at a time."""
        store, key = self._split(url)
        bucket, count = url.removesuffix(key).rstrip("/"), 0
        try:
            for page in store.list(key.rstrip("/") or None, chunk_size=1000):
                yield from (_file(f"{bucket}/{entry['path']}", entry) for entry in page)
                count += len(page)
                progress(f"listing {url}", count)
        except self._failures as error:
            raise _failure(url, error) from error

    def folders(self, url: str) -> list[str]:
        store, key = self._split(url)
        try:
            prefixes = store.list_with_delimiter(key.rstrip("/") or None)["common_prefixes"]
        except self._failures as error:
            raise _failure(url, error) from error
        return [prefix.rpartition("/")[2] for prefix in prefixes]

    def _split(self, url: str) -> tuple[Any, str]:
        scheme, _, rest = url.partition("://")
        bucket, _, key = rest.partition("/")
        with self._lock:
            if (name := (scheme, bucket, self._settings)) not in self._stores:
                self._stores[name] = self._connect(scheme, bucket)
        return self._stores[name], key

    def _connect(self, scheme: str, bucket: str) -> Any:
        # The name becomes part of a URL, and with some settings part of its host.
        if not (bucket.isascii() and bucket.translate(str.maketrans("", "", "-._")).isalnum()):
            raise ConfigError(f"{bucket!r} is not the name of a bucket")
        patience, pause = timedelta(seconds=PATIENCE), timedelta(seconds=FIRST_PAUSE)
        client: dict[str, Any] = {"read_timeout": patience, "timeout": timedelta(minutes=10)}
        if any(os.environ.get(name, "").startswith("http://") for name in _ENDPOINTS[scheme].split()):
            client["allow_http"] = True
        backoff = {"init_backoff": pause, "max_backoff": patience / 4, "base": 3}
        try:
            return getattr(self._library, _STORES[scheme])(
                bucket,
                config={"skip_signature": True} if is_anonymous(scheme) else None,
                client_options=client,
                retry_config={"max_retries": RETRIES, "retry_timeout": patience, "backoff": backoff},
            )
        except self._failures as error:
            raise ConfigError(f"cannot use {scheme}://{bucket}: {_summary(error)}") from error


def _file(url: str, meta: dict[str, Any]) -> File:
    return File(url, meta["size"], stamp_of(meta["e_tag"] or str(meta["last_modified"])))


def _summary(error: Exception) -> str:
    return str(error).partition("\n\nDebug source")[0][:500]


def _failure(url: str, error: Exception) -> StorageError:
    scheme = url.partition("://")[0]
    message = f"cannot read {url}: {_summary(error)}"
    if is_anonymous(scheme):
        variable = _CREDENTIALS[scheme].split()[0]
        message += f". The request was anonymous: set {variable} on the server, or {_MACHINE_CREDENTIALS}=1"
    return StorageError(message, file=url)
