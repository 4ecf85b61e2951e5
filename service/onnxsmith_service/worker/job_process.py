"""The entry points of a job process, the only process that parses or runs uploaded files.

They import `execution` lazily, since the worker imports this module and must not load a runtime.
"""

import signal
import tempfile
from multiprocessing.connection import Connection

from onnxsmith.common.progress import Progress
from onnxsmith.schemas.report import GateError
from onnxsmith_service.common import logs
from onnxsmith_service.common.interpreter import tune_interpreter
from onnxsmith_service.schemas.job import Failure
from onnxsmith_service.worker import failures, isolation
from onnxsmith_service.worker.messages import JobMessage, JobProcessConfig, JobResult


def _initialize_process() -> None:
    # Ctrl-C signals the whole process group, but only the worker may terminate this process.
    for stop_signal in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop_signal, signal.SIG_IGN)
    isolation.remove_unlisted_variables()
    tune_interpreter()
    logs.configure_logging()
    isolation.kill_on_parent_exit()


def send_machine_description(pipe: Connection) -> None:
    _initialize_process()
    from onnxsmith_service.worker.execution import describe_machine

    pipe.send_bytes(describe_machine().model_dump_json().encode())


def run_job(pipe: Connection, config: JobProcessConfig) -> None:
    """Run `config.job`, and send its progress and then its result over `pipe`."""
    _initialize_process()
    logs.current_job_id.set(config.job.id)
    tempfile.tempdir = str(config.temporary_directory)
    memory_limit_mb = isolation.limit_memory(config.memory_limit_mb)

    def send_message(message: JobMessage) -> None:
        pipe.send_bytes(message.model_dump_json().encode())

    def send_progress(progress: Progress) -> None:
        send_message(JobMessage(progress=progress))

    try:
        from onnxsmith_service.worker.execution import execute_job

        result = JobResult(summary=execute_job(config, send_progress))
    except GateError as error:
        result = JobResult(error=Failure.from_error(error), summary=error.report.summary)
    except MemoryError:
        result = JobResult(error=failures.create_out_of_memory_failure(memory_limit_mb))
    except Exception as error:
        result = JobResult(error=failures.convert_exception(error))
    send_message(JobMessage(result=result))
