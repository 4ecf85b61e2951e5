"""The tools' virtual environments, and the measurement of a command's resource usage."""

import os
import shutil
import subprocess
import sys
import venv
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

SOURCE_DIRECTORY = Path(__file__).parent
CACHE_DIRECTORY = Path(
    os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "onnxsmith", "benchmark"
)
ONNXSMITH_EXECUTABLE = Path(sys.executable).with_name("onnxsmith")
# Olive sends a startup event despite its own opt-out, unless CI is also set.
_TELEMETRY_OPT_OUT_VARIABLES = "ORT_DISABLE_TELEMETRY", "NNCF_CI", "OLIVE_DISABLE_TELEMETRY", "CI"
_MAX_ERROR_LENGTH = 200
# A child inherits its parent's peak RSS, so a small intermediate process takes the measurement.
_MEASUREMENT_SCRIPT = """
import resource, subprocess, sys, time
start_s = time.monotonic()
exit_status = subprocess.call(sys.argv[1:], stdout=subprocess.DEVNULL)
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(time.monotonic() - start_s, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024)
sys.exit(exit_status)
"""


class ResourceUsage(NamedTuple):
    wall_time_s: float
    cpu_time_s: float
    peak_rss_mb: float


class ToolFailedError(Exception):
    """A tool exited with an error, or its model does not run."""


def prepare_environment(name: str) -> Path:
    """Install requirements-NAME.txt unless it is up to date, and return the interpreter's path."""
    directory = CACHE_DIRECTORY / f"env-{name}"
    requirements_path = SOURCE_DIRECTORY / f"requirements-{name}.txt"
    python_path = directory / "bin" / "python"
    installed_path = directory / "installed.txt"
    if not installed_path.exists() or installed_path.read_text() != requirements_path.read_text():
        venv.create(directory, with_pip=True, clear=True)
        command = [python_path, "-m", "pip", "install", "-qq", "-r", requirements_path]
        subprocess.run(command, check=True)
        shutil.copy(requirements_path, installed_path)
    return python_path


def measure_command(command: Sequence[str | Path]) -> ResourceUsage:
    """Run `command` in a temporary directory. Raises `ToolFailedError` if it fails."""
    environment = os.environ | dict.fromkeys(_TELEMETRY_OPT_OUT_VARIABLES, "1")
    with TemporaryDirectory() as scratch_directory:
        result = subprocess.run(
            [sys.executable, "-S", "-c", _MEASUREMENT_SCRIPT, *command],
            cwd=scratch_directory,
            env=environment,
            capture_output=True,
            text=True,
        )
    if result.returncode:
        last_line = result.stderr.strip().rpartition("\n")[2]
        raise ToolFailedError(last_line[:_MAX_ERROR_LENGTH])
    return ResourceUsage(*map(float, result.stdout.split()))
