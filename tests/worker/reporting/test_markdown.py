import re

from onnxsmith.reporting import render_markdown
from worker.reporting.parsing import parse_markdown
from worker.reporting.reports import SENSITIVE_LAYER_INDEX, enlarge_report, rename_report


def test_markdown_prevents_mentions_and_autolinks_in_names(report):
    comment = parse_markdown(render_markdown(rename_report(report, "@team #12 https://a.example")))
    text_before_code_block = comment.text.partition("onnxsmith optimize")[0]
    assert "team" in text_before_code_block
    assert not re.search(r"@\w|#\d|://", text_before_code_block)


def test_markdown_truncates_large_report_and_keeps_most_sensitive_layer(report):
    large_report = enlarge_report(report, 2000)
    large_report.accuracy.outputs *= 500
    comment = render_markdown(large_report)
    assert len(comment) < 20_000
    assert f"| /block{SENSITIVE_LAYER_INDEX}/Conv | fp32 | 10.0 dB |" in comment
