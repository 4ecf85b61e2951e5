"""The long-running commands `serve` and `worker`."""

from typing import Annotated

from typer import Option

from onnxsmith.common.errors import ErrorCode, InputError
from onnxsmith_service.cli import options
from onnxsmith_service.common.logs import configure_logging
from onnxsmith_service.common.signals import stop_on_signals

WorkerCount = Annotated[
    int | None, Option("--workers", help="The number of concurrent jobs.", show_default="2")
]


def run_server(
    *,
    host: Annotated[
        str | None,
        Option(
            "--host",
            help="The address to bind. Any address but loopback requires an API key.",
            show_default="127.0.0.1",
        ),
    ] = None,
    port: Annotated[
        int | None,
        Option("--port", help="The TCP port; 0 selects a free one.", show_default="8000"),
    ] = None,
    data_directory: options.DataDirectory = None,
    worker_count: WorkerCount = None,
) -> None:
    """Run the API, the dashboard and workers."""
    # Installed first, so that a signal during the slow imports also stops the process cleanly.
    stop_event = stop_on_signals()
    configure_logging()
    from onnxsmith_service.common.settings import load_settings
    from onnxsmith_service.server import serving

    settings = load_settings(host=host, port=port, data=data_directory, workers=worker_count)
    serving.run_server(settings, stop_event)


def run_workers(
    *, data_directory: options.DataDirectory = None, worker_count: WorkerCount = None
) -> None:
    """Run additional workers on a server's database and storage."""
    stop_event = stop_on_signals()
    configure_logging()
    from onnxsmith_service.common.settings import load_settings
    from onnxsmith_service.server import supervisor

    settings = load_settings(data=data_directory, workers=worker_count)
    if not settings.workers:
        raise InputError(
            ErrorCode.BAD_SETTING,
            "The number of workers is 0; expected at least 1.",
            "Set --workers or ONNXSMITH_WORKERS to 1 or more.",
        )
    supervisor.run_workers(settings, stop_event)
