"""The entry point of a worker process.

It defers the slow imports, so that the signal handlers are installed before an early Ctrl-C.
"""

import socket
from typing import Any

from onnxsmith_service.common.interpreter import tune_interpreter
from onnxsmith_service.common.logs import configure_logging
from onnxsmith_service.common.signals import stop_on_signals


def launch_worker(
    setting_values: dict[str, Any], worker_id: str, notification_socket: socket.socket
) -> None:
    stop_event = stop_on_signals()
    tune_interpreter()
    configure_logging()
    from onnxsmith_service.common.settings import Settings
    from onnxsmith_service.worker.worker_process import run_worker

    run_worker(Settings(**setting_values), worker_id, notification_socket, stop_event)
