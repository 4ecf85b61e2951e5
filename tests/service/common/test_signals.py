import subprocess
import sys

import pytest

IMPORTS = """
import signal, sys, threading
from onnxsmith_service.common.signals import stop_on_signals
"""
HANG_DURING_SHUTDOWN_SCRIPT = """
stop_event = stop_on_signals(timeout_s=0.2)
def block_forever():
    threading.Event().wait()
{stop_statement}
stop_event.wait()
block_forever()
"""
SIGNAL_AT_EVERY_LINE_SCRIPT = """
stop_event = stop_on_signals(timeout_s=20)
def raise_sigterm(*_):
    signal.raise_signal(signal.SIGTERM)
    return raise_sigterm
thread = threading.Thread(target=stop_event.wait)
thread.start()
sys.settrace(raise_sigterm)
stop_event.wait()
stop_event.set()
thread.join()
sys.settrace(None)
"""


def run_script(script):
    command = [sys.executable, "-c", IMPORTS + script]
    return subprocess.run(command, capture_output=True, text=True, timeout=60)


@pytest.mark.parametrize(
    "stop_statement", ["signal.raise_signal(signal.SIGTERM)", "stop_event.set()"]
)
def test_watchdog_logs_traceback_and_exits_when_shutdown_hangs(stop_statement):
    result = run_script(HANG_DURING_SHUTDOWN_SCRIPT.format(stop_statement=stop_statement))
    assert result.returncode == 1
    assert "in block_forever" in result.stderr


def test_signal_handler_does_not_deadlock_when_signals_repeat():
    result = run_script(SIGNAL_AT_EVERY_LINE_SCRIPT)
    assert result.stderr == ""
    assert result.returncode == 0
