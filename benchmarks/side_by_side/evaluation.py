"""Runs each tool on a model, and evaluates the result without any of onnxsmith's code."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from catalog import MODEL_FILE, SAMPLES_DIRECTORY, TEST_SAMPLES_DIRECTORY, Feed
from processes import (
    CACHE_DIRECTORY,
    ONNXSMITH_EXECUTABLE,
    SOURCE_DIRECTORY,
    ResourceUsage,
    ToolFailedError,
    measure_command,
    prepare_environment,
)

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime

_MIN_BENCHMARK_DURATION_S = 2
_MIN_ROUND_COUNT = 5
_MIN_MEAN_SQUARED_ERROR = 1e-30
_LOG_SEVERITY_FATAL = 4


class ToolRun(NamedTuple):
    output_path: Path
    usage: ResourceUsage


class ToolResult(NamedTuple):
    tool_name: str
    usage: ResourceUsage
    sqnr_db: float
    speedup: float
    # Relative to the original model.
    size_ratio: float


class BenchmarkModel:
    """A model of the catalog, which is exported into the cache unless it is already there."""

    def __init__(self, name: str, images_directory: Path, sentences_path: Path) -> None:
        directory = CACHE_DIRECTORY / name
        self.name = name
        self.path = directory / MODEL_FILE
        self.samples_directory = directory / SAMPLES_DIRECTORY
        self.test_samples_directory = directory / TEST_SAMPLES_DIRECTORY
        if not self.test_samples_directory.exists():
            directory.mkdir(parents=True, exist_ok=True)
            script = [prepare_environment("tools"), "-Wignore", SOURCE_DIRECTORY / "catalog.py"]
            arguments = [name, images_directory, sentences_path, directory]
            subprocess.run([*script, *arguments], check=True, stdout=sys.stderr)


def run_third_party_tool(tool_name: str, model: BenchmarkModel) -> ToolRun:
    python_path = prepare_environment("nncf" if tool_name == "NNCF" else "tools")
    output_path = model.path.with_name("third_party.onnx")
    arguments = [tool_name, model.path, model.samples_directory, output_path]
    usage = measure_command([python_path, SOURCE_DIRECTORY / "third_party_tools.py", *arguments])
    return ToolRun(output_path, usage)


def run_onnxsmith(model_path: Path, samples_path: Path | None, spec: dict[str, Any]) -> ToolRun:
    output_directory = model_path.with_name("result")
    spec_path = model_path.with_name("spec.json")
    spec_path.write_text(json.dumps(spec))
    arguments = [model_path, "--spec", spec_path, "--out", output_directory]
    if samples_path:
        arguments += ["--samples", samples_path]
    usage = measure_command([ONNXSMITH_EXECUTABLE, "optimize", *arguments])
    return ToolRun(output_directory / "model.onnx", usage)


class ToolEvaluator:
    """Evaluates on test samples that no tool receives, with default options on one thread."""

    def __init__(self, model: BenchmarkModel, max_sample_count: int | None = None) -> None:
        self._model = model
        self._original_session = _create_session(model.path)
        sample_paths = sorted(model.test_samples_directory.iterdir())[:max_sample_count]
        self._feeds = [dict(np.load(path)) for path in sample_paths]
        self._expected_outputs = self._compute_outputs(self._original_session)

    def evaluate_onnxsmith(self, **spec: Any) -> ToolResult:
        run = run_onnxsmith(self._model.path, self._model.samples_directory, spec)
        return self._evaluate_run("onnxsmith", run)

    def evaluate_third_party_tool(self, tool_name: str) -> ToolResult | None:
        """Return None if the tool fails, or if its model does not run."""
        try:
            return self._evaluate_run(tool_name, run_third_party_tool(tool_name, self._model))
        except ToolFailedError:
            return None

    def _evaluate_run(self, tool_name: str, run: ToolRun) -> ToolResult:
        try:
            session = _create_session(run.output_path)
            actual_outputs = self._compute_outputs(session)
        except Exception as error:  # ONNX Runtime's exceptions share no other base class.
            raise ToolFailedError(str(error)) from error
        sqnr_db = min(map(_compute_sqnr_db, actual_outputs, self._expected_outputs, strict=True))
        size_ratio = run.output_path.stat().st_size / self._model.path.stat().st_size
        return ToolResult(tool_name, run.usage, sqnr_db, self._measure_speedup(session), size_ratio)

    def _compute_outputs(self, session: Any) -> list[np.ndarray]:
        """Return each output, flattened and concatenated over all samples."""
        outputs_by_sample = [session.run(None, feed) for feed in self._feeds]
        samples_by_output = zip(*outputs_by_sample, strict=True)
        return [np.concatenate(arrays, axis=None) for arrays in samples_by_output]

    def _measure_speedup(self, session: Any) -> float:
        speedups = []
        end_s = time.monotonic() + _MIN_BENCHMARK_DURATION_S
        while len(speedups) < _MIN_ROUND_COUNT or time.monotonic() < end_s:
            feed = self._feeds[len(speedups) % len(self._feeds)]
            original_s = _measure_latency_s(self._original_session, feed)
            optimized_s = _measure_latency_s(session, feed)
            speedups.append(original_s / optimized_s)
        return float(np.median(speedups))


def _compute_sqnr_db(actual: np.ndarray, expected: np.ndarray) -> float:
    mean_squared_error = max(np.mean((actual - expected) ** 2), _MIN_MEAN_SQUARED_ERROR)
    return float(10 * np.log10(expected.var() / mean_squared_error))


def _measure_latency_s(session: Any, feed: Feed) -> float:
    session.run(None, feed)  # Warms the CPU caches, as in a server.
    start_s = time.thread_time()
    session.run(None, feed)
    return time.thread_time() - start_s


def _create_session(model_path: Path) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = _LOG_SEVERITY_FATAL
    return onnxruntime.InferenceSession(model_path, options)
