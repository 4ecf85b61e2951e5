from onnxsmith.reporting.operator_chart import build_operator_charts
from onnxsmith.schemas.report import Latency, OperatorTime


def test_latency_chart_groups_quantized_kernel_with_float_kernel(report):
    report.latency = Latency(
        original_ms=8, optimized_ms=4, speedup=2, speedup_interval=(2, 2), rounds=9, threads=1
    )
    report.operator_times = [
        OperatorTime(op_type="Conv", original_ms=4, optimized_ms=0),
        OperatorTime(op_type="QLinearConv", original_ms=0, optimized_ms=3),
        OperatorTime(op_type="QuantizeLinear", original_ms=0, optimized_ms=1),
    ]
    latency_chart = next(build_operator_charts(report))
    texts = {row.label: [bar.text for bar in row.bars] for row in latency_chart.rows}
    assert texts == {"Conv": ["8 ms", "3 ms"], "Quantize, Dequantize": ["none", "1 ms"]}
