"""Properties that span all report formats."""

import re
import subprocess
import sys
from xml.etree import ElementTree

from hypothesis import given, settings
from hypothesis import strategies as st

from onnxsmith.reporting import render_html, render_junit, render_markdown
from onnxsmith.schemas.report import Report, TargetCheck
from onnxsmith.schemas.spec import parse_spec
from worker.builders import make_model
from worker.reporting.parsing import HtmlDocument, parse_markdown
from worker.reporting.reports import INJECTION_TEXT, rename_report

SPECIAL_CHARACTERS = "<>&\"'`*_[]()|\\~#@!:/-\n\r\t\x00\x1b a1="


def test_write_reports_writes_four_formats(optimize, tmp_path):
    report = optimize(make_model("g (float[4] x) => (float[4] y) { y = Relu(x) }")).report
    texts = {path.name: path.read_text() for path in (tmp_path / "out").glob("report.*")}
    assert Report.model_validate_json(texts.pop("report.json")) == report
    assert sorted(texts) == ["report.html", "report.md", "report.xml"]
    assert all(report.summary.headline in text for text in texts.values())


def test_reporting_imports_no_runtime_or_template_engine():
    heavy_modules = {"jinja2", "numpy", "onnx", "onnx_ir", "onnxruntime"}
    code = f"import sys, onnxsmith.reporting; print({heavy_modules} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.just(INJECTION_TEXT) | st.text(SPECIAL_CHARACTERS, min_size=1))
def test_renderers_escape_special_characters_in_names(shared_report, special_text):
    name = f"n{special_text}n"
    plain_report = rename_report(shared_report, "plain")
    special_report = rename_report(shared_report, name)
    page = HtmlDocument(render_html(special_report))
    assert page.get_structure() == HtmlDocument(render_html(plain_report)).get_structure()
    comment = parse_markdown(render_markdown(special_report))
    assert comment.get_structure() == parse_markdown(render_markdown(plain_report)).get_structure()
    if name.isprintable():
        assert " ".join(name.split()) in comment.text.replace("\N{WORD JOINER}", "")
        assert name in page.text
    test_case = ElementTree.fromstring(render_junit(special_report)).find(".//testcase")
    assert test_case.get("name") == re.sub("[\x00\x01\x1b]", "\ufffd", name) + "/y"


def test_renderers_show_target_check_and_omit_io_conversions_from_fallbacks(report):
    report.spec = parse_spec({"precision": "int8", "target": "qnn"})
    report.target_check = TargetCheck(
        runtime="the NPU", is_emulated=True, against="cpu", accuracy=report.accuracy
    )
    (fallback,) = report.placement.fallbacks
    assert fallback.remedy in render_html(report)
    fallback.is_conversion = True
    text = HtmlDocument(render_html(report)).text
    assert "On the NPU, emulated" in text
    assert "converts an input or output" in text
    assert fallback.remedy not in text + render_markdown(report)
    assert 'classname="onnxsmith.target"' in render_junit(report)
