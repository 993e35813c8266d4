"""Files on a web server. obstore is not used here, because it follows a redirect to any host."""

import contextlib
import random
import time
from collections.abc import Callable, Iterator
from typing import BinaryIO, TypeVar

import httpx

from dataservice.config.context import Context
from dataservice.sources.buckets import FIRST_PAUSE, PATIENCE, RETRIES
from dataservice.sources.file import MISSING, File, stamp_of
from dataservice_client.errors import ConfigError, StorageError

T = TypeVar("T")

_REDIRECTS = 5
_jitter = random.Random()  # Not the global generator, which users' code relies on.


class _Busy(Exception):
    """The server gave an answer that may be different next time."""


class Web:
    def __init__(self, context: Context) -> None:
        self._context = context
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=64)
        self._client = httpx.Client(timeout=PATIENCE, limits=limits, headers={"Accept-Encoding": "identity"})
        self.whole_only: set[str] = set()
        """The URLs whose server ignored the range that `stat` asked for."""

    def stat(self, url: str) -> File:
        # Not HEAD: a signed URL is valid for one method, and this also shows whether ranges work.
        def describe(reply: httpx.Response) -> File:
            if reply.status_code == 200:
                self.whole_only.add(url)
            return _file(url, reply)

        return self._get(url, "bytes=0-0", describe)

    def fetch(self, file: File, start: int, length: int) -> bytes:
        def body(reply: httpx.Response) -> bytes:
            if length != file.size and not reply.headers.get("content-range", "").startswith(f"bytes {start}-"):
                _check(file, reply)
                raise StorageError(f"the server of {file.path} does not answer range requests", file=file.path)
            return b"".join(_pieces(file, reply, length))

        return self._get(file.path, f"bytes={start}-{start + length - 1}", body)

    def download(self, file: File, into: BinaryIO) -> None:
        def body(reply: httpx.Response) -> None:
            into.seek(0)
            into.writelines(_pieces(file, reply, file.size))

        self._get(file.path, "bytes=0-", body)

    def _get(self, url: str, span: str, use: Callable[[httpx.Response], T]) -> T:
        deadline, tries = time.monotonic() + PATIENCE, 0
        while True:
            try:
                with contextlib.closing(self._follow(url, span)) as reply:
                    if reply.status_code >= 500 or reply.status_code in (408, 429):
                        raise _Busy(f"HTTP {reply.status_code}")
                    return use(reply)
            except (httpx.InvalidURL, httpx.UnsupportedProtocol, UnicodeError) as error:
                raise ConfigError(f"{url} is not a URL that can be read: {error}") from error
            except (httpx.HTTPError, _Busy) as error:
                if tries == RETRIES or time.monotonic() > deadline:
                    raise StorageError(f"cannot read {url} after {tries + 1} tries: {error}", file=url) from error
            time.sleep(FIRST_PAUSE * 2**tries * _jitter.uniform(0.5, 1))
            tries += 1

    def _follow(self, url: str, span: str) -> httpx.Response:
        request = self._client.build_request("GET", url, headers={"Range": span})
        for _ in range(_REDIRECTS + 1):
            if not self._context.trusted:
                self._context.resolve(str(request.url))  # As it will be sent, with any dot segments gone.
            reply = self._client.send(request, stream=True)
            if reply.next_request is None:
                return reply
            reply.close()
            request = reply.next_request
        raise StorageError(f"{url} redirects more than {_REDIRECTS} times", file=url)


def _file(url: str, reply: httpx.Response) -> File:
    status, headers = reply.status_code, reply.headers
    if status in (404, 410):
        return File(url, MISSING, 0)
    if status not in (200, 206, 416):
        raise StorageError(f"cannot read {url}: HTTP {status} {reply.reason_phrase}", file=url)
    size = headers.get("content-length", "") if status == 200 else headers.get("content-range", "0").rpartition("/")[2]
    tag = headers.get("etag") or headers.get("last-modified", "")
    if not size.isdecimal() or len(size) > 18:
        raise StorageError(f"the server of {url} does not give its size", file=url)
    if not tag and status != 416:
        raise StorageError(f"the server of {url} gives no ETag or Last-Modified, so a change would go unseen", file=url)
    return File(url, int(size), stamp_of(tag))


def _check(file: File, reply: httpx.Response) -> None:
    if _file(file.path, reply)[:3] != file[:3]:
        raise file.changed()


def _pieces(file: File, reply: httpx.Response, length: int) -> Iterator[bytes]:
    _check(file, reply)
    for piece in reply.iter_raw():
        length -= len(piece)
        if length < 0:
            break
        yield piece
    if length:
        raise _Busy("the reply has the wrong length")
