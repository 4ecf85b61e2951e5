"""Periodic background work."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from onnxsmith_service.common.errors import get_first_line

logger = logging.getLogger(__name__)

_JOIN_TIMEOUT_S = 5


@contextmanager
def run_periodically(
    callback: Callable[[], None], interval_s: float, description: str
) -> Iterator[None]:
    """Call `callback` in a thread, immediately and then every `interval_s`, until the block exits.

    An exception does not end the loop. Of consecutive failures, only the first is logged.
    """
    stop_event = threading.Event()

    def run_loop() -> None:
        has_logged_failure = False
        while not stop_event.is_set():
            try:
                callback()
                has_logged_failure = False
            except Exception as error:
                if not has_logged_failure:
                    cause = get_first_line(error)
                    logger.warning("%s failed and will be retried: %s", description, cause)
                has_logged_failure = True
            stop_event.wait(interval_s)

    # A daemon thread, so that an unresponsive database cannot block the process's exit.
    thread = threading.Thread(target=run_loop, name=description, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop_event.set()
        thread.join(_JOIN_TIMEOUT_S)
