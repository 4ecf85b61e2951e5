"""Runs the `onnxsmith` executable, and inspects its process tree."""

import os
import re
import signal
import subprocess
import sysconfig
import time
from contextlib import suppress
from pathlib import Path

import psutil

from service.backends import SqliteBackend
from service.harness.environment import create_environment
from service.harness.polling import TIMEOUT_S, wait_until

EXECUTABLE_PATH = str(Path(sysconfig.get_path("scripts"), "onnxsmith"))
# The process tree is: command, worker, fork server, job process.
_WORKER_DEPTH = 1
_JOB_PROCESS_DEPTH = 3


def run_command(*arguments, timeout_s=TIMEOUT_S, **variables):
    """Run `onnxsmith` to completion, with `variables` in its environment."""
    return subprocess.run(
        [EXECUTABLE_PATH, *map(str, arguments)],
        env=create_environment(**variables),
        capture_output=True,
        text=True,
        timeout=timeout_s,
    )


def has_exited(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class ServiceProcess:
    """A long-running `onnxsmith` command in its own process group.

    Args:
        backend: A backend, or the directory for a `SqliteBackend`.
        arguments: The command line, without `--data`.
        data_directory: The value of `--data`. By default, `backend` chooses it.
        variables: Additional environment variables.
    """

    def __init__(self, backend, *arguments, data_directory=None, **variables):
        self.backend = SqliteBackend(backend) if isinstance(backend, Path) else backend
        self.data_directory = data_directory or self.backend.choose_data_directory()
        self._log_path = self.backend.directory / f"{time.monotonic_ns()}.log"
        with self._log_path.open("w") as log_file:
            self.process = subprocess.Popen(
                [EXECUTABLE_PATH, *arguments, "--data", self.data_directory],
                env=create_environment(**self.backend.variables | variables),
                stdout=log_file,
                stderr=log_file,
                start_new_session=True,
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()

    def stop(self):
        """Terminate the command, kill the rest of its process group, and return its exit status."""
        self.process.terminate()
        try:
            return self.process.wait(TIMEOUT_S)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)

    def kill_process_group(self):
        """Simulate the loss of the command's machine."""
        os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def read_log(self):
        return self._log_path.read_text()

    def wait_for_log(self, pattern):
        """Return the first match of `pattern` in the log. Fails if the command exits."""

        def search_log():
            assert self.process.poll() is None, self.read_log()
            return re.search(pattern, self.read_log())

        return wait_until(search_log)

    def list_scratch_files(self):
        return list((self.data_directory / "scratch").glob("*/*"))

    def list_descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def find_worker_process(self):
        """Return a worker that has started its fork server, or None."""
        with suppress(psutil.NoSuchProcess):
            for process in self._iter_descendants(_WORKER_DEPTH):
                if process.children():
                    return process
        return None

    def find_job_process(self):
        with suppress(psutil.NoSuchProcess):
            return next(self._iter_descendants(_JOB_PROCESS_DEPTH), None)
        return None

    def wait_for_job_process(self):
        return wait_until(self.find_job_process)

    def _iter_descendants(self, depth):
        for process in self.list_descendants():
            ancestors = process.parents()
            if len(ancestors) >= depth and ancestors[depth - 1].pid == self.process.pid:
                yield process
