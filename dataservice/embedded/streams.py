"""Streams that end with their epoch, so that the next one sees the program's objects as they are by then."""

from collections.abc import Iterator

from dataservice.embedded.private import PrivateServer
from dataservice_client.errors import DataServiceError
from dataservice_client.frames import Frame
from dataservice_client.receiver import Receiver, Stream


def _is_last(frame: Frame) -> bool:
    return frame.kind == "end" or bool(frame.info.get("last"))


class InlineEpoch(Stream):
    def take(self, timeout: float, patience: float) -> Frame:
        if not self.usable:
            raise DataServiceError("this iteration was closed, or began before a fork; call iter(loader) again")
        frame = super().take(timeout, patience)
        if _is_last(frame):
            self.close()
        return frame

    def close(self) -> None:
        super().close()
        self._frames = iter(())  # They refer back to this stream, and would hold its memory until a collection.


class WorkersEpoch(Receiver):
    """It has a server to itself, which its thread stops, so that the trainer does not wait for that."""

    _dial: PrivateServer

    def _read(self) -> Iterator[Frame]:
        frames = super()._read()
        try:
            last = False
            while not last:
                last = _is_last(frame := next(frames))
                yield frame
                del frame
        finally:
            del frames  # Closes its connection.
            self._dial.stop()

    def take(self, timeout: float, patience: float) -> Frame:
        frame = super().take(timeout, patience)
        if _is_last(frame):
            self.close()
        return frame
