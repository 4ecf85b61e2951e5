"""The reference pages list what the code defines."""

import re
import runpy
from pathlib import Path

import pytest

import onnxsmith
from onnxsmith.common.errors import ErrorCode
from onnxsmith.common.stages import STAGES
from onnxsmith.passes.legalization import LEGALIZATION_RULES
from onnxsmith.schemas import registry, report
from onnxsmith.schemas.preprocessing import IMAGE_PRESETS, Images
from onnxsmith.schemas.spec import Budget, Require, Spec, parse_spec

DOCS_DIRECTORY = Path(__file__).parents[2] / "docs"

_YAML_BLOCK = re.compile(r"^```yaml\n(.*?)^```", re.DOTALL | re.MULTILINE)
_SECTION = re.compile(r"^## (\w+)\n(.*?)(?=^## |\Z)", re.DOTALL | re.MULTILINE)


def read_page(file_name):
    return (DOCS_DIRECTORY / file_name).read_text(encoding="utf-8")


@pytest.fixture(scope="module")
def generator():
    return runpy.run_path(str(DOCS_DIRECTORY / "generate_reference.py"))


@pytest.mark.parametrize("file_name", ["legalization.md", "report-json.md"])
def test_generated_page_is_current(generator, tmp_path, file_name):
    generator["write_pages"](tmp_path)
    expected_text = (tmp_path / file_name).read_text(encoding="utf-8")
    assert read_page(file_name) == expected_text, "Run: python docs/generate_reference.py"


def test_runtime_issues_match_legalization_rules(generator):
    assert set(generator["RUNTIME_ISSUES"]) == {rule.id for rule in LEGALIZATION_RULES}


def test_report_page_lists_every_field():
    sections = dict(
        re.findall(r"^## (\w+)\n(.*?)(?=^## |\Z)", read_page("report-json.md"), re.S | re.M)
    )
    models = [
        value
        for value in vars(report).values()
        if hasattr(value, "model_fields") and value.__module__ == report.__name__
    ]
    assert report.Report in models
    for model in models:
        documented_fields = re.findall(r"^\| `(\w+)`", sections[model.__name__], re.MULTILINE)
        assert documented_fields == list(model.model_fields)


def test_python_api_page_lists_exactly_the_error_codes():
    section = read_page("python-api.md").partition("## Error codes")[2]
    assert set(re.findall(r"^\| `(\w+)`", section, re.MULTILINE)) == set(ErrorCode)


@pytest.mark.parametrize(
    ("file_name", "names"),
    [
        ("legalization.md", [rule.id for rule in LEGALIZATION_RULES]),
        ("python-api.md", [*onnxsmith.__all__, *STAGES]),
        ("spec.md", [*Spec.model_fields, *Budget.model_fields, *Require.model_fields]),
        ("samples.md", [*Images.model_fields, *IMAGE_PRESETS]),
        ("targets.md", registry.TARGETS),
        ("precision.md", registry.PRECISIONS),
    ],
)
def test_page_lists_public_names(file_name, names):
    page = read_page(file_name)
    assert [name for name in names if f"`{name}`" not in page] == []


@pytest.mark.parametrize(
    "file_name",
    ["budget-not-met.md", "rules.md", "samples.md", "spec.md", "targets.md", "tutorial.md"],
)
def test_yaml_examples_are_valid_specs(file_name):
    examples = _YAML_BLOCK.findall(read_page(file_name))
    assert examples
    for example in examples:
        assert parse_spec(example) != Spec()
