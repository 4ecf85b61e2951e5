"""The worker's side of a job process: starts it, monitors it and kills it."""

import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import NamedTuple

from onnxsmith.common.progress import Progress
from onnxsmith_service.common.errors import ServiceErrorCode
from onnxsmith_service.schemas.job import Failure, Step
from onnxsmith_service.schemas.queue import Machine
from onnxsmith_service.worker import failures, isolation, job_process
from onnxsmith_service.worker.messages import JobMessage, JobProcessConfig, JobResult

_POLL_INTERVAL_S = 0.1
_EXIT_TIMEOUT_S = 5
_MAX_MESSAGE_BYTES = 1 << 24

if sys.platform == "win32":
    _process_context = multiprocessing.get_context("spawn")
else:
    # A fork of a process that has imported the engine starts in milliseconds instead of seconds.
    _process_context = multiprocessing.get_context("forkserver")
    _process_context.set_forkserver_preload(
        [job_process.__name__, "onnxsmith_service.worker.execution"]
    )


class _ChildProcess(NamedTuple):
    process: BaseProcess
    pipe: Connection


@contextmanager
def _start_child(entry_point: Callable[..., None], *arguments: object) -> Iterator[_ChildProcess]:
    """Run `entry_point(pipe, *arguments)` in a process that is killed when the block exits."""
    read_end, write_end = _process_context.Pipe(duplex=False)
    process = _process_context.Process(target=entry_point, args=(write_end, *arguments))
    with read_end:
        with write_end:
            process.start()
        try:
            yield _ChildProcess(process, read_end)
        finally:
            process.kill()
            process.join()


def start_fork_server() -> Machine:
    """Start the fork server without credentials, and return the machine that a child detects.

    Call this before other threads use the environment, which it modifies temporarily.
    """
    removed_variables = isolation.remove_unlisted_variables()
    try:
        with _start_child(job_process.send_machine_description) as child:
            return Machine.model_validate_json(child.pipe.recv_bytes())
    except EOFError:
        sys.exit("The worker is exiting, because its first child process died.")
    finally:
        os.environ.update(removed_variables)


def run_job_process(
    config: JobProcessConfig,
    timeout_s: float,
    on_step: Callable[[Step], None],
    should_continue: Callable[[], bool],
) -> JobResult | None:
    """Run a job in a child process, and return its result, which is a failure after `timeout_s`.

    Polls `should_continue`. Once that returns False, kills the process and returns None.
    """
    start_time_s = time.monotonic()
    last_check_time_s = start_time_s
    last_progress = None
    with _start_child(job_process.run_job, config) as child:
        while time.monotonic() - start_time_s < timeout_s:
            if child.pipe.poll(_POLL_INTERVAL_S):
                try:
                    message_json = child.pipe.recv_bytes(_MAX_MESSAGE_BYTES)
                except EOFError:
                    child.process.join(_EXIT_TIMEOUT_S)
                    return _create_crash_result(child.process.exitcode, last_progress)
                message = JobMessage.model_validate_json(message_json)
                if message.progress is None:
                    return message.result
                last_progress = message.progress
                on_step(Step(**dict(last_progress), at=datetime.now(UTC)))
            if time.monotonic() - last_check_time_s >= _POLL_INTERVAL_S:
                if not should_continue():
                    return None
                last_check_time_s = time.monotonic()
    return JobResult(error=failures.create_timeout_failure(timeout_s))


def _create_crash_result(exit_code: int | None, last_progress: Progress | None) -> JobResult:
    stage = f"in the '{last_progress.stage}' stage" if last_progress else "at startup"
    # `multiprocessing` reports termination by a signal as the negated signal number.
    exit_signal = -exit_code if exit_code and exit_code < 0 else None
    if exit_signal and exit_signal == signal.SIGKILL:
        failure = Failure(
            code=ServiceErrorCode.OUT_OF_MEMORY,
            message=f"The job's process was killed {stage}, most likely by the OOM killer.",
            hint=failures.OUT_OF_MEMORY_HINT,
        )
        return JobResult(error=failure, was_killed=True)
    cause = signal.strsignal(exit_signal) if exit_signal else f"exit status {exit_code}"
    failure = Failure(
        code=ServiceErrorCode.CRASHED,
        message=f"The job's process crashed {stage} ({cause}).",
        hint="Check that ONNX Runtime alone runs the model on these samples. "
        "If it does, the worker may be out of memory; see the server's log.",
    )
    return JobResult(error=failure)
