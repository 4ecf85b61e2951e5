"""Paired bar charts of the latency and the node count by operator type."""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from onnxsmith.reporting.formatting import format_duration
from onnxsmith.schemas.report import Latency, OperatorTime, Report

_MAX_ROW_COUNT = 10
# The rest of a row's width is reserved for the value's text.
_MAX_BAR_WIDTH_PERCENT = 76
_KERNEL_VARIANT_AFFIXES = re.compile(
    r"^(QLinear|DynamicQuantize|Nhwc|Fused|Bias|Fast|Skip)+|Integer$"
)


class OperatorBar(NamedTuple):
    width_percent: float
    text: str


class OperatorRow(NamedTuple):
    label: str
    # The original model's bar, then the optimized model's.
    bars: list[OperatorBar]


class OperatorChart(NamedTuple):
    title: str
    rows: list[OperatorRow]


class _Measurement(NamedTuple):
    label: str
    original: float
    optimized: float


def build_operator_charts(report: Report) -> Iterator[OperatorChart]:
    """Yield the latency chart, if the models were profiled, and the node count chart."""
    if report.latency and report.operator_times:
        latencies = _apportion_latency(report.latency, report.operator_times)
        yield _build_chart("Latency per sample", latencies, _format_latency)
    original_counts = report.original.operators
    optimized_counts = report.optimized.operators
    counts = [
        _Measurement(op_type, original_counts.get(op_type, 0), optimized_counts.get(op_type, 0))
        for op_type in original_counts | optimized_counts
    ]
    counts.sort(key=lambda count: (-abs(count.original - count.optimized), -count.original))
    yield _build_chart("Nodes", counts, "{:,}".format)


def _format_latency(latency_ms: float) -> str:
    return format_duration(latency_ms) if latency_ms else "none"


def _apportion_latency(latency: Latency, kernels: list[OperatorTime]) -> list[_Measurement]:
    """Divide each model's median latency among operator families, slowest first.

    A profile is too short to be compared with another, so it provides only the proportions.
    """
    original_scale = latency.original_ms / (sum(kernel.original_ms for kernel in kernels) or 1)
    optimized_scale = latency.optimized_ms / (sum(kernel.optimized_ms for kernel in kernels) or 1)
    totals: dict[str, _Measurement] = {}
    for kernel in kernels:
        family = _get_operator_family(kernel.op_type)
        total = totals.get(family, _Measurement(family, 0, 0))
        totals[family] = _Measurement(
            family,
            total.original + original_scale * kernel.original_ms,
            total.optimized + optimized_scale * kernel.optimized_ms,
        )
    return sorted(totals.values(), key=lambda total: -max(total.original, total.optimized))


def _get_operator_family(kernel_type: str) -> str:
    """Map a quantized or fused kernel to the same label as the kernel that it replaces."""
    op_type = kernel_type.rpartition(".")[2]
    if "MatMul" in op_type or "Gemm" in op_type:
        return "MatMul, Gemm"
    if op_type.endswith(("QuantizeLinear", "DequantizeLinear")):
        return "Quantize, Dequantize"
    if op_type.startswith("Reorder"):
        return "Reorder"
    return _KERNEL_VARIANT_AFFIXES.sub("", op_type) or op_type


def _build_chart(
    title: str, measurements: list[_Measurement], format_value: Callable[[float], str]
) -> OperatorChart:
    if len(measurements) > _MAX_ROW_COUNT:
        remainder = measurements[_MAX_ROW_COUNT - 1 :]
        remainder_total = _Measurement(
            f"{len(remainder)} others",
            sum(item.original for item in remainder),
            sum(item.optimized for item in remainder),
        )
        measurements = [*measurements[: _MAX_ROW_COUNT - 1], remainder_total]
    max_value = max((max(item.original, item.optimized) for item in measurements), default=0) or 1

    def create_bar(value: float) -> OperatorBar:
        width_percent = round(_MAX_BAR_WIDTH_PERCENT * value / max_value, 1)
        return OperatorBar(width_percent, format_value(value))

    rows = [
        OperatorRow(item.label, [create_bar(item.original), create_bar(item.optimized)])
        for item in measurements
    ]
    return OperatorChart(title, rows)
