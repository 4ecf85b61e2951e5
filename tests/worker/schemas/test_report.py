import json

import pytest
from pydantic import ValidationError

from onnxsmith.schemas.inspection import Inspection
from onnxsmith.schemas.report import LayerPrecision, Report
from worker.builders import make_model


def test_report_ignores_unknown_spec_fields_but_validates_known_ones(optimize):
    model = make_model("g (float[4] x) => (float[4] y) { y = Relu(x) }")
    report = optimize(model, budget={"outputs": {"y": {"min_sqnr_db": 30}}}).report
    document = report.model_dump(mode="json")
    spec = document["spec"]
    limits = document["accuracy"]["outputs"][0]["limits"]
    for section in (spec, spec["require"], spec["budget"], spec["budget"]["outputs"]["y"], limits):
        section["future_field"] = 1
    assert Report.model_validate_json(json.dumps(document)) == report
    spec["threads"] = 0
    with pytest.raises(ValidationError, match=r"spec\.threads"):
        Report.model_validate(document)


@pytest.mark.parametrize("document_class", [Report, Inspection])
def test_json_schema_describes_every_field(document_class):
    root_schema = document_class.model_json_schema()
    undescribed_fields = [
        f"{schema['title']}.{name}"
        for schema in (root_schema, *root_schema["$defs"].values())
        for name, field in schema["properties"].items()
        if not field.get("description")
    ]
    assert undescribed_fields == []


def test_layer_precision_identifies_weight_only_values():
    weight_only_values = [precision for precision in LayerPrecision if precision.is_weight_only]
    assert weight_only_values == ["fp16 weights", "int8 weights", "int4 weights"]
