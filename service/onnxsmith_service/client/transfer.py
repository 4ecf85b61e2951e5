"""Progress reporting for uploads and downloads."""

from collections.abc import Callable, Iterable, Iterator
from enum import StrEnum
from typing import NamedTuple


class TransferDirection(StrEnum):
    UPLOAD = "Uploading"
    DOWNLOAD = "Downloading"


class Transfer(NamedTuple):
    """The argument of a client's `on_transfer` callback.

    Attributes:
        what: "Uploading" or "Downloading".
        done_bytes: The bytes transferred so far. Restarts from 0 when the request is retried.
        total_bytes: The size of the whole transfer.
    """

    what: str
    done_bytes: int
    total_bytes: int


type OnTransfer = Callable[[Transfer], None]


def track_transfer(
    chunks: Iterable[bytes],
    direction: TransferDirection,
    total_bytes: int,
    on_transfer: OnTransfer | None,
) -> Iterator[bytes]:
    """Yield `chunks`, and call `on_transfer` after each has been consumed."""
    done_bytes = 0
    for chunk in chunks:
        yield chunk
        done_bytes += len(chunk)
        if on_transfer:
            on_transfer(Transfer(direction.value, done_bytes, total_bytes))
