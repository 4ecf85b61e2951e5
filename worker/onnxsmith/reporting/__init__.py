"""Report rendering as JSON, HTML, Markdown and JUnit XML. Importing this loads no runtime."""

from pathlib import Path

from onnxsmith.reporting.html import compile_templates, render_html
from onnxsmith.reporting.junit import render_junit
from onnxsmith.reporting.markdown import render_markdown
from onnxsmith.reporting.output_ownership import (
    HTML_REPORT_FILE,
    JSON_REPORT_FILE,
    JUNIT_REPORT_FILE,
    MARKDOWN_REPORT_FILE,
)
from onnxsmith.schemas.report import Report

__all__ = ["compile_templates", "render_html", "render_junit", "render_markdown", "write_reports"]


def write_reports(report: Report, directory: Path) -> None:
    """Write `report` into `directory` in every format, overwriting existing files.

    For a user's directory, pass the staging directory of `replace_results`.
    """
    text_by_file_name = {
        JSON_REPORT_FILE: report.model_dump_json(indent=1),
        HTML_REPORT_FILE: render_html(report),
        MARKDOWN_REPORT_FILE: render_markdown(report),
        JUNIT_REPORT_FILE: render_junit(report),
    }
    for file_name, text in text_by_file_name.items():
        (directory / file_name).write_text(text, encoding="utf-8")
