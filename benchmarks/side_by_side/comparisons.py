"""Tables that compare onnxsmith with other optimizers."""

import sys
from collections.abc import Sequence
from statistics import geometric_mean

import catalog
import third_party_tools
from evaluation import (
    BenchmarkModel,
    ToolEvaluator,
    ToolResult,
    run_onnxsmith,
    run_third_party_tool,
)
from processes import ResourceUsage, ToolFailedError
from tables import print_header, print_row

_LOSSLESS_DB = 70
# An INT8 result of another tool counts only if it has at least this speedup.
_MIN_USEFUL_SPEEDUP = 1.2
# onnxsmith's budget exceeds the best other tool's SQNR by this much, which halves the error.
_BUDGET_MARGIN_DB = 6
_MIN_BUDGET_DB = 15
_FLOAT_TEST_SAMPLE_COUNT = 16
_INT4_MODEL_NAMES = "minilm", "distilgpt2_step"
_FAILED = "fails"


def print_lossless_table(models: Sequence[BenchmarkModel]) -> None:
    tool_names = list(third_party_tools.LOSSLESS_TOOLS)
    print_header("Lossless speed", ["model", *tool_names, "onnxsmith", "over the best other tool"])
    speed_ratios = []
    for model in models:
        evaluator = ToolEvaluator(model, _FLOAT_TEST_SAMPLE_COUNT)
        tool_results = [evaluator.evaluate_third_party_tool(name) for name in tool_names]
        onnxsmith_result = evaluator.evaluate_onnxsmith(target="cpu")
        assert onnxsmith_result.sqnr_db >= _LOSSLESS_DB, onnxsmith_result
        best_speedup = max([1, *(result.speedup for result in tool_results if result)])
        speed_ratios.append(onnxsmith_result.speedup / best_speedup)
        cells = [
            _format_ratio(result.speedup) if result else _FAILED
            for result in (*tool_results, onnxsmith_result)
        ]
        print_row(model.name, *cells, _format_ratio(speed_ratios[-1]))
    _print_mean_row(len(tool_names) + 1, speed_ratios)


def print_fp16_table(models: Sequence[BenchmarkModel]) -> None:
    print_header("FP16", ["model", "ONNX Runtime's converter", "onnxsmith"])
    for model in models:
        evaluator = ToolEvaluator(model, _FLOAT_TEST_SAMPLE_COUNT)
        results = list(map(evaluator.evaluate_third_party_tool, third_party_tools.FP16_TOOLS))
        results.append(evaluator.evaluate_onnxsmith(precision="fp16"))
        cells = [
            f"{result.sqnr_db:.0f} dB, {result.size_ratio:.0%}" if result else _FAILED
            for result in results
        ]
        print_row(model.name, *cells)


def print_int8_table(models: Sequence[BenchmarkModel]) -> None:
    result_columns = ["best other tool", "its result", "its cost", "onnxsmith's result", "its cost"]
    print_header("INT8", ["model", *result_columns, "speed over the other tool"])
    speed_ratios = []
    for model in models:
        evaluator = ToolEvaluator(model)
        best_result = _find_best_int8_result(model, evaluator)
        if best_result:
            budget_db = best_result.sqnr_db + _BUDGET_MARGIN_DB
            best_speedup = best_result.speedup
            cells = [
                best_result.tool_name,
                _format_result(best_result),
                _format_usage(best_result.usage),
            ]
        else:
            budget_db = _MIN_BUDGET_DB
            best_speedup = 1
            cells = ["none", "", ""]
        result = evaluator.evaluate_onnxsmith(
            target="cpu", precision="auto", budget={"min_sqnr_db": budget_db}
        )
        speed_ratios.append(result.speedup / best_speedup)
        cells += [_format_result(result), _format_usage(result.usage)]
        print_row(model.name, *cells, _format_ratio(speed_ratios[-1]))
    _print_mean_row(len(result_columns), speed_ratios)


def _find_best_int8_result(model: BenchmarkModel, evaluator: ToolEvaluator) -> ToolResult | None:
    """Return the most accurate result of another tool that is fast and accurate enough."""
    if model.name in catalog.TRANSFORMER_MODELS:
        tools = third_party_tools.DYNAMIC_INT8_TOOLS
    else:
        tools = third_party_tools.STATIC_INT8_TOOLS
    results = [result for result in map(evaluator.evaluate_third_party_tool, tools) if result]
    descriptions = [f"{result.tool_name}: {_format_result(result)}" for result in results]
    print(model.name, *descriptions, sep="; ", file=sys.stderr)
    usable_results = [
        result
        for result in results
        if result.speedup >= _MIN_USEFUL_SPEEDUP
        and result.sqnr_db + _BUDGET_MARGIN_DB >= _MIN_BUDGET_DB
    ]
    return max(usable_results, key=lambda result: result.sqnr_db, default=None)


def print_int4_table(models: Sequence[BenchmarkModel]) -> None:
    print_header("INT4", ["model", "ONNX Runtime's quantizer", "its cost", "onnxsmith", "its cost"])
    for model in models:
        if model.name not in _INT4_MODEL_NAMES:
            continue
        evaluator = ToolEvaluator(model)
        results = list(map(evaluator.evaluate_third_party_tool, third_party_tools.INT4_TOOLS))
        results.append(evaluator.evaluate_onnxsmith(precision="int4"))
        cells = []
        for result in results:
            if result:
                cells.append(f"{_format_result(result)}, {result.size_ratio:.0%}")
                cells.append(_format_usage(result.usage))
            else:
                cells += [_FAILED, ""]
        print_row(model.name, *cells)


def print_cost_table(models: Sequence[BenchmarkModel]) -> None:
    tool_names = list(third_party_tools.SELF_VERIFYING_TOOLS)
    print_header("Cost of a lossless job", ["model", *tool_names, "onnxsmith", "time", "memory"])
    time_ratios = []
    memory_ratios = []
    for model in models:
        tool_usages = [_measure_tool_usage(name, model) for name in tool_names]
        first_sample_path = min(model.samples_directory.iterdir())
        run = run_onnxsmith(model.path, first_sample_path, {"measure_latency": False})
        cells = [_format_usage(usage) if usage else _FAILED for usage in (*tool_usages, run.usage)]
        if measured_usages := [usage for usage in tool_usages if usage]:
            min_cpu_time_s = min(usage.cpu_time_s for usage in measured_usages)
            min_peak_rss_mb = min(usage.peak_rss_mb for usage in measured_usages)
            time_ratios.append(min_cpu_time_s / run.usage.cpu_time_s)
            memory_ratios.append(min_peak_rss_mb / run.usage.peak_rss_mb)
            cells += [_format_ratio(time_ratios[-1]), _format_ratio(memory_ratios[-1])]
        print_row(model.name, *cells)
    _print_mean_row(len(tool_names) + 1, time_ratios, memory_ratios)


def _measure_tool_usage(tool_name: str, model: BenchmarkModel) -> ResourceUsage | None:
    try:
        return run_third_party_tool(tool_name, model).usage
    except ToolFailedError:
        return None


def _print_mean_row(empty_cell_count: int, *ratio_columns: list[float]) -> None:
    empty_cells = [""] * empty_cell_count
    means = [_format_ratio(geometric_mean(ratios)) for ratios in ratio_columns if ratios]
    print_row("geometric mean", *empty_cells, *means)


def _format_ratio(ratio: float) -> str:
    return f"{ratio:.2f}x"


def _format_result(result: ToolResult) -> str:
    return f"{result.sqnr_db:.1f} dB, {_format_ratio(result.speedup)}"


def _format_usage(usage: ResourceUsage) -> str:
    return f"{usage.cpu_time_s:.1f} s, {usage.peak_rss_mb:,.0f} MB"
