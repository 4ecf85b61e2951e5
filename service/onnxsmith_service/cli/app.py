"""The command tree and its exit statuses.

Each command imports its dependencies when it runs, so that `--help` is fast.
"""

import io
import sys
import tempfile
import traceback
from enum import IntEnum
from typing import Annotated

import typer

import onnxsmith
from onnxsmith.common.errors import InputError, OnnxsmithError
from onnxsmith_service.cli import inspection, jobs, keys, optimization, service
from onnxsmith_service.cli.display import escape_for_terminal
from onnxsmith_service.common.errors import ServiceErrorCode, create_internal_error, is_disk_full


class ExitStatus(IntEnum):
    GATE_FAILED = 1
    INVALID_INPUT = 2
    FAILURE = 3


app = typer.Typer(
    help="Optimize an ONNX model, verify the result and report what changed.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command("optimize")(optimization.optimize_model)
app.command("compare")(optimization.compare_models)
app.command("inspect")(inspection.inspect_model)
app.command("rules")(inspection.list_rules)
app.command("serve")(service.run_server)
app.command("worker")(service.run_workers)
app.add_typer(jobs.app, name="jobs")
app.add_typer(keys.app, name="keys")


def _print_version(*, is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print(f"onnxsmith {version('onnxsmith')}")
        raise typer.Exit


@app.callback()
def _declare_global_options(
    *,
    show_version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


def run_app() -> None:
    """Run the command in `sys.argv`, and convert any exception to a message and an exit status."""
    # A character that the console's encoding lacks must not fail a finished job.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    try:
        app()
    except Exception as exception:
        error = _convert_exception(exception)
        print(f"error: {escape_for_terminal(error.message)}", file=sys.stderr)
        print(f"hint: {escape_for_terminal(error.hint)}", file=sys.stderr)
        sys.exit(_get_exit_status(error).value)


def _get_exit_status(error: OnnxsmithError) -> ExitStatus:
    if isinstance(error, InputError):
        return ExitStatus.INVALID_INPUT
    # Accessed lazily, because its module imports Pydantic.
    if isinstance(error, onnxsmith.GateError):
        return ExitStatus.GATE_FAILED
    return ExitStatus.FAILURE


def _convert_exception(exception: Exception) -> OnnxsmithError:
    """Return the error to display. An unexpected exception's traceback goes to a log file."""
    if isinstance(exception, OnnxsmithError):
        return exception
    if isinstance(exception, MemoryError):
        hint = "Use fewer or smaller samples, or fix large dimensions with 'shapes' in the spec."
        return OnnxsmithError(
            ServiceErrorCode.OUT_OF_MEMORY, "The machine ran out of memory.", hint
        )
    if is_disk_full(exception):
        return OnnxsmithError(
            ServiceErrorCode.DISK_FULL, "The disk is full.", "Free disk space and try again."
        )
    if isinstance(exception, PermissionError | IsADirectoryError | NotADirectoryError):
        message = f"The path '{exception.filename}' cannot be used: {exception.strerror}."
        return InputError("bad_path", message, "Check the path and its permissions.")
    with tempfile.NamedTemporaryFile(
        "w", encoding="utf-8", prefix="onnxsmith-", suffix=".log", delete=False
    ) as log_file:
        traceback.print_exception(exception, file=log_file)
    return create_internal_error(log_file.name)
