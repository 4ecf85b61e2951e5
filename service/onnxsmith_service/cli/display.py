"""Terminal output: progress, tables and JSON."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from onnxsmith.common.progress import Progress
    from onnxsmith_service.client import OnTransfer, Transfer

type OnProgress = Callable[[Progress], None]


@contextmanager
def open_progress_display() -> Iterator[OnProgress]:
    """Yield a callback that shows progress on stderr: a bar on a terminal, otherwise lines."""
    if sys.stderr.isatty():
        with _open_progress_bar() as update_bar:
            yield update_bar
    else:
        yield _create_progress_logger()


def _create_progress_logger() -> OnProgress:
    previous_message = ""

    def log_progress(progress: Progress) -> None:
        nonlocal previous_message
        if progress.message != previous_message:
            message = escape_for_terminal(progress.message)
            print(f"[{progress.fraction:4.0%}] {message}", file=sys.stderr)
        previous_message = progress.message

    return log_progress


@contextmanager
def _open_progress_bar() -> Iterator[OnProgress]:
    import rich.console
    import rich.progress

    columns = (
        rich.progress.BarColumn(),
        rich.progress.TaskProgressColumn(),
        rich.progress.TimeElapsedColumn(),
        rich.progress.TextColumn("{task.description}", markup=False),
    )
    console = rich.console.Console(stderr=True)
    with rich.progress.Progress(*columns, console=console, transient=True) as bar:
        task_id = bar.add_task("Starting", total=1)

        def update_bar(progress: Progress) -> None:
            description = escape_for_terminal(progress.message)
            bar.update(task_id, completed=progress.fraction, description=description)

        yield update_bar


def create_transfer_callback(on_progress: OnProgress) -> OnTransfer:
    """Return an `on_transfer` callback that reports uploads and downloads to `on_progress`."""
    from onnxsmith.common.progress import Progress
    from onnxsmith.reporting.formatting import format_file_size

    def report_transfer(transfer: Transfer) -> None:
        message = f"{transfer.what} {format_file_size(transfer.total_bytes)}"
        fraction = transfer.done_bytes / max(transfer.total_bytes, 1)
        on_progress(Progress(stage="transfer", fraction=fraction, message=message))

    return report_transfer


def escape_for_terminal(text: str) -> str:
    """Escape unprintable characters, so a name in a model cannot inject terminal or CI commands."""
    return "".join(
        character if character.isprintable() else repr(character)[1:-1] for character in text
    )


def print_lines(*lines: str) -> None:
    print("\n".join(escape_for_terminal(line) for line in lines))


def print_json(document: object) -> None:
    from pydantic_core import to_json

    print(to_json(document, indent=1, ensure_ascii=True).decode())


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """Print `header` and `rows` in left-aligned columns."""
    text_rows = [list(header)]
    text_rows += [[_format_cell(value) for value in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*text_rows, strict=True)]
    for row in text_rows:
        padded_cells = [cell.ljust(width) for cell, width in zip(row, widths, strict=True)]
        print_lines("  ".join(padded_cells).rstrip())


def _format_cell(value: object) -> str:
    if isinstance(value, datetime):
        return f"{value.astimezone():%Y-%m-%d %H:%M}"
    return "-" if value in (None, "") else str(value)
