"""The time limit of a job's search."""

import time


class Deadline:
    """Expires `duration_s` after its creation, on the monotonic clock."""

    def __init__(self, duration_s: float) -> None:
        self._expires_at = time.monotonic() + duration_s

    @property
    def is_expired(self) -> bool:
        return time.monotonic() > self._expires_at
