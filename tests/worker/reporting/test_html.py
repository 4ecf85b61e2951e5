import json
import re

from onnxsmith.reporting import render_html
from onnxsmith.schemas.spec import parse_spec
from worker.builders import make_model
from worker.reporting.parsing import HtmlDocument
from worker.reporting.reports import enlarge_report


def test_html_references_no_external_resource(report):
    source = render_html(report)
    urls = [
        attributes[name]
        for _, attributes in HtmlDocument(source).tags
        for name in ("href", "src")
        if name in attributes
    ]
    assert len(urls) > 5
    assert all(url.startswith(("#", "data:")) for url in urls)
    assert not re.search(r"url\(|@import", source)


def test_html_contains_metrics_and_reproduction_steps(report):
    text = HtmlDocument(render_html(report)).text
    for expected in (
        f"{report.summary.sqnr_db:.1f} dB",
        "8 real samples in the test split, held out from 24 others",
        report.environment.processor,
        report.original.sha256,
        report.samples.sha256,
        "onnxsmith optimize layer.onnx --samples SAMPLES --spec spec.json --out result",
    ):
        assert expected in text
    spec_fields, _ = json.JSONDecoder().raw_decode(text, text.index('{\n  "target"'))
    assert parse_spec(spec_fields) == report.spec


def test_html_adds_metric_columns_only_when_measured(report):
    assert "Top-1 drop" not in render_html(report)
    output = report.accuracy.outputs[0]
    output.points_lost = 1.25
    output.worst_part = "<slice>"
    output.worst_part_db = 12.5
    page = HtmlDocument(render_html(report))
    assert all(expected in page.text for expected in ("Top-1 drop", "1.25", "12.5 dB"))
    assert ("span", {"title": "<slice>"}) in page.tags


def test_html_size_is_bounded_with_many_changes(report):
    assert len(HtmlDocument(render_html(enlarge_report(report, 2000))).tags) < 2000


def test_html_size_is_bounded_with_many_outputs_and_alternating_precisions(report):
    large_report = enlarge_report(report, 20_000).model_copy(update={"changes": []})
    for layer in large_report.layers[::2]:
        layer.precision = "fp16"
    violation = "the last output has new NaNs"
    passing_output = large_report.accuracy.outputs[0]
    failing_output = passing_output.model_copy(update={"sqnr_db": 90, "misses": [violation]})
    large_report.accuracy.outputs = [passing_output] * 5000 + [failing_output]
    page = HtmlDocument(render_html(large_report))
    assert len(page.tags) < 4000
    assert violation in page.text


def test_html_graph_diff_identifies_unnamed_node_by_output(optimize):
    model = make_model("g (float[4] x) => (float[4] y) { copy = Identity(x) y = Abs(copy) }")
    assert '["copy"]' in render_html(optimize(model).report)
