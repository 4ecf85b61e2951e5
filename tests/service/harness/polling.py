"""Waits for a change of state in another process."""

import time

TIMEOUT_S = 90
_POLL_INTERVAL_S = 0.05


def wait_until(predicate, timeout_s=TIMEOUT_S):
    """Poll `predicate` and return its first truthy result. Fails after `timeout_s`."""
    deadline_s = time.monotonic() + timeout_s
    while not (result := predicate()):
        assert time.monotonic() < deadline_s, f"{predicate} is still false after {timeout_s} s"
        time.sleep(_POLL_INTERVAL_S)
    return result
