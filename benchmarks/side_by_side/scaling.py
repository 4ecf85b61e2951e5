"""How a job's time and memory scale with ten times as many nodes or samples."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx
from evaluation import BenchmarkModel, run_onnxsmith
from processes import CACHE_DIRECTORY, ONNXSMITH_EXECUTABLE, ResourceUsage, measure_command
from tables import print_header, print_row

type UsageByJob = dict[str, ResourceUsage]

_SCALE_FACTOR = 10
_NODE_COUNT = 5000
_SAMPLE_COUNT = 128
_SAMPLE_SCALING_MODEL_NAMES = "mobilenetv2", "minilm"
_WIDTH = 16
_NODES_PER_LAYER = 4
# A latency benchmark takes a fixed time, which would hide the scaling.
_UNTIMED_SPEC = {"measure_latency": False}


def print_scaling_table(models: Sequence[BenchmarkModel]) -> None:
    print_header("Ten times the input", ["job", "small", "ten times that", "time", "memory"])
    for measure_jobs, topology, make_model in (
        (_measure_lossless_jobs, "deep", make_deep_model),
        (_measure_lossless_jobs, "wide", make_wide_model),
        (_measure_lossy_jobs, "deep", make_deep_model),
    ):
        small_usages = _measure_model(measure_jobs, make_model(_NODE_COUNT))
        large_usages = _measure_model(measure_jobs, make_model(_SCALE_FACTOR * _NODE_COUNT))
        for job_name, small_usage in small_usages.items():
            label = f"`{job_name}` on a {topology} graph, {_NODE_COUNT:,} nodes"
            _print_scaling_row(label, small_usage, large_usages[job_name])
    for model in models:
        if model.name in _SAMPLE_SCALING_MODEL_NAMES:
            small_usage = _measure_auto_job(model, _SAMPLE_COUNT)
            large_usage = _measure_auto_job(model, _SCALE_FACTOR * _SAMPLE_COUNT)
            label = f"`auto` on {model.name}, {_SAMPLE_COUNT} samples"
            _print_scaling_row(label, small_usage, large_usage)


def _print_scaling_row(label: str, small: ResourceUsage, large: ResourceUsage) -> None:
    cells = [f"{usage.wall_time_s:.1f} s, {usage.peak_rss_mb:,.0f} MB" for usage in (small, large)]
    time_ratio = large.wall_time_s / small.wall_time_s
    memory_ratio = large.peak_rss_mb / small.peak_rss_mb
    print_row(label, *cells, f"{time_ratio:.1f}x", f"{memory_ratio:.1f}x")


def _measure_auto_job(model: BenchmarkModel, sample_count: int) -> ResourceUsage:
    sample_paths = sorted(model.samples_directory.iterdir())
    with TemporaryDirectory(dir=CACHE_DIRECTORY) as directory:
        for index in range(sample_count):
            # Equal samples are deduplicated, so each repetition is rolled along its last axis.
            shift, source_index = divmod(index, len(sample_paths))
            source_feed = np.load(sample_paths[source_index])
            feed = {name: np.roll(array, shift, -1) for name, array in source_feed.items()}
            np.savez(Path(directory, f"{index:04}.npz"), **feed)
        spec = {"target": "cpu", "precision": "auto"}
        return run_onnxsmith(model.path, Path(directory), spec).usage


def _measure_model(
    measure_jobs: Callable[[Path], UsageByJob], model: onnx.ModelProto
) -> UsageByJob:
    with TemporaryDirectory() as directory:
        model_path = Path(directory, "model.onnx")
        onnx.save(model, model_path)
        return measure_jobs(model_path)


def _measure_lossless_jobs(model_path: Path) -> UsageByJob:
    run = run_onnxsmith(model_path, None, _UNTIMED_SPEC)
    spec_path = model_path.with_name("compare.json")
    spec_path.write_text(json.dumps(_UNTIMED_SPEC))
    compare_arguments = [model_path, run.output_path, "--spec", spec_path, "--out", "comparison"]
    return {
        "inspect": measure_command([ONNXSMITH_EXECUTABLE, "inspect", model_path]),
        "fp32": run.usage,
        "compare": measure_command([ONNXSMITH_EXECUTABLE, "compare", *compare_arguments]),
    }


def _measure_lossy_jobs(model_path: Path) -> UsageByJob:
    # Rounding error accumulates with depth. A loose budget keeps both sizes on the same code path.
    spec = _UNTIMED_SPEC | {"allow_generated_samples": True, "budget": {"min_sqnr_db": 20}}
    return {
        precision: run_onnxsmith(model_path, None, spec | {"precision": precision}).usage
        for precision in ("fp16", "int8")
    }


def make_deep_model(node_count: int) -> onnx.ModelProto:
    """Make a chain of residual blocks."""
    layer_count = node_count // (_NODES_PER_LAYER + 1)
    statements = []
    for index in range(layer_count):
        statements.append(_format_layer(index, f"x{index}"))
        statements.append(f"x{index + 1} = Add(x{index}, t{index})")
    return _parse_model(statements, layer_count, f"float[N,{_WIDTH}] x{layer_count}")


def make_wide_model(node_count: int) -> onnx.ModelProto:
    """Make parallel layers that all consume the input, followed by one Concat."""
    layer_count = node_count // _NODES_PER_LAYER
    statements = [_format_layer(index, "x0") for index in range(layer_count)]
    layer_outputs = ", ".join(f"t{index}" for index in range(layer_count))
    statements.append(f"y = Concat<axis = 1>({layer_outputs})")
    return _parse_model(statements, layer_count, f"float[N,{_WIDTH * layer_count}] y")


def _format_layer(index: int, input_name: str) -> str:
    """Format four nodes as ONNX text. The Mul and the Identity fold into the MatMul."""
    return (
        f"m{index} = MatMul({input_name}, w{index}) s{index} = Mul(m{index}, half) "
        f"i{index} = Identity(s{index}) t{index} = Tanh(i{index})"
    )


def _parse_model(statements: list[str], layer_count: int, graph_output: str) -> onnx.ModelProto:
    header = '<ir_version: 8, opset_import: ["": 17]>'
    signature = f"(float[N,{_WIDTH}] x0) => ({graph_output}) <float half = {{0.5}}>"
    model = onnx.parser.parse_model(f"{header} blocks {signature} {{ {' '.join(statements)} }}")
    weights = np.random.default_rng(0).standard_normal((layer_count, _WIDTH, _WIDTH), np.float32)
    for index, weight in enumerate(weights / np.float32(4 * layer_count**0.5)):
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight, f"w{index}"))
    return model
