import shlex

import pytest

from onnxsmith.reporting import overview
from onnxsmith.schemas.spec import parse_spec
from worker.builders import make_model


def test_format_command_uses_options_for_simple_spec_and_quotes_file_name(report):
    report.spec = parse_spec({"precision": "fp16", "target": "cpu"})
    report.original.name = "-my model's $(x).onnx"
    arguments = shlex.split(overview.format_command(report))
    assert arguments[2] == "./-my model's $(x).onnx"
    assert arguments[5:-2] == ["--target", "cpu", "--precision", "fp16"]


@pytest.mark.parametrize(
    "graph_text",
    ["g (float[4, 5] x) => (int64[1, 5] y) { y = ArgMax(x) }", "g (float[4] x) => (float[4] x) {}"],
)
def test_metric_cards_report_equal_outputs_without_float_error(optimize, graph_text):
    speed_card, _, accuracy_card = overview.build_metric_cards(
        optimize(make_model(graph_text)).report
    )
    assert (speed_card.value, accuracy_card.value) == ("Not measured", "Equal")
