"""Graceful shutdown on SIGINT and SIGTERM, with a watchdog for a process that hangs."""

import _thread
import faulthandler
import signal
import threading


def stop_on_signals(timeout_s: float = 60) -> threading.Event:
    """Install handlers for SIGINT and SIGTERM, and return the stop event that they set.

    If the process is still running `timeout_s` after any caller sets the event, it logs the
    traceback of each thread and exits. Its jobs are then requeued, as after a kill.
    """
    stop_event = threading.Event()

    def handle_signal(*_: object) -> None:
        # A handler must acquire no lock, as the interrupted thread may hold it. `Event.set`
        # acquires one, and `Thread.start` waits for one that `Thread.join` holds.
        if not stop_event.is_set():
            _thread.start_new_thread(stop_event.set, ())

    def run_watchdog() -> None:
        stop_event.wait()
        faulthandler.dump_traceback_later(timeout_s, exit=True)

    for stop_signal in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop_signal, handle_signal)
    threading.Thread(target=run_watchdog, daemon=True).start()
    return stop_event
