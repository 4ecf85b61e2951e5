"""The contract of `PrecisionScheme`, for the schemes of every precision in the registry."""

import numpy as np
import onnx
import pytest

from onnxsmith.common.deadline import Deadline
from onnxsmith.common.progress import ProgressTracker
from onnxsmith.data.sample import Sample
from onnxsmith.graph import graph_utils, shape_inference
from onnxsmith.model.loading import get_weight_store, load_model
from onnxsmith.model.model_file import read_model_file
from onnxsmith.model.saving import to_proto
from onnxsmith.passes.driver import TrackedModel
from onnxsmith.precision.context import PrecisionContext
from onnxsmith.precision.ignored_scope import ExclusionReason, IgnoredScope
from onnxsmith.precision.scheme_selection import SchemeSelection
from onnxsmith.schemas.registry import PRECISIONS
from onnxsmith.schemas.report import LayerPrecision
from onnxsmith.schemas.spec import Spec
from onnxsmith.targets import get_target
from worker.builders import compute_sqnr_db, make_model, make_samples

ORIGINAL = make_model(
    """g (float[N,16,6,6] x) => (float[N,8] y) {
        [conv] a = Conv(x, w1)
        [relu] b = Relu(a)
        [flatten] c = Flatten(b)
        [dense] d = MatMul(c, w2)
        [ignored] y = MatMul(d, w3)
    }""",
    w1=(8, 16, 3, 3),
    w2=(128, 64),
    w3=(64, 8),
)
FEEDS = make_samples(x=(1, 16, 6, 6))
LOSSY_SPECS = [
    *({"precision": name} for name in PRECISIONS if name != "fp32"),
    {"precision": "auto", "objective": "size"},
]


def create_schemes(directory, spec_fields):
    onnx.save(ORIGINAL, directory / "model.onnx")
    model = load_model(read_model_file(directory / "model.onnx", directory))
    shape_inference.declare_input_dims(model)
    shape_inference.infer_model(model)
    samples = [Sample.from_feed(str(index), feed) for index, feed in enumerate(FEEDS)]
    context = PrecisionContext(
        spec=Spec(**spec_fields),
        target=get_target("portable"),
        ignored_scope=IgnoredScope(model, ["ignored"], (), ()),
        calibration_samples=samples,
        range_samples=samples,
        scratch_directory=directory,
        deadline=Deadline(np.inf),
        progress=ProgressTracker(),
    )
    return list(SchemeSelection(context, TrackedModel(model, max_growth_bytes=0)))


@pytest.fixture(scope="module", params=LOSSY_SPECS, ids=lambda spec: "-".join(spec.values()))
def schemes(request, tmp_path_factory):
    schemes = create_schemes(tmp_path_factory.mktemp("schemes"), request.param)
    assert schemes
    return schemes


def export_model(model):
    """Serialize `model` with its weights embedded."""
    proto = to_proto(model)
    onnx.load_external_data_for_model(proto, str(get_weight_store(model).directory))
    return proto


def convert_all_groups(scheme):
    return scheme.apply_plan(frozenset(scheme.groups))


def measure_sqnr_db(conversion):
    model = conversion.emulated_model or conversion.tracked_model.model
    return compute_sqnr_db(ORIGINAL, export_model(model), FEEDS)


def test_scheme_selection_yields_no_scheme_for_fp32(tmp_path):
    assert create_schemes(tmp_path, {"precision": "fp32"}) == []


def test_scheme_refers_only_to_its_own_groups_and_nodes(schemes):
    for scheme in schemes:
        groups = set(scheme.groups)
        node_names = {node.name for node in graph_utils.iter_nodes(scheme.base_model.model.graph)}
        assert len(groups) == len(scheme.groups)
        assert all(source.groups for source in scheme.error_sources)
        assert all(groups.issuperset(source.groups) for source in scheme.error_sources)
        assert all(groups.issuperset(boundary.groups) for boundary in scheme.boundaries)
        assert all(node_names.issuperset(group.node_names) for group in groups)
        assert node_names.issuperset(layer.name for layer in scheme.layers)


def test_apply_plan_is_lossless_when_plan_is_empty(schemes):
    for scheme in schemes:
        conversion = scheme.apply_plan(frozenset())
        assert conversion.precisions == {}
        assert measure_sqnr_db(conversion) > 100


def test_apply_plan_creates_valid_model_with_same_interface(schemes):
    for scheme in schemes:
        conversion = convert_all_groups(scheme)
        converted = export_model(conversion.tracked_model.model)
        onnx.checker.check_model(converted, full_check=True)
        assert converted.graph.input == ORIGINAL.graph.input
        assert converted.graph.output == ORIGINAL.graph.output
        assert {"conv", "dense"} <= conversion.precisions.keys()
        assert set(conversion.precisions.values()) <= set(LayerPrecision) - {LayerPrecision.FP32}
        assert 10 < measure_sqnr_db(conversion) < 100


def test_apply_plan_is_repeatable_and_preserves_base_model(schemes):
    for scheme in schemes:
        base_proto = export_model(scheme.base_model.model)
        first_proto = export_model(convert_all_groups(scheme).tracked_model.model)
        assert export_model(convert_all_groups(scheme).tracked_model.model) == first_proto
        assert export_model(scheme.base_model.model) == base_proto


def test_apply_plan_skips_ignored_scope(schemes):
    for scheme in schemes:
        reasons = {layer.name: layer.reason for layer in scheme.layers}
        assert reasons["ignored"] == ExclusionReason.KEEP_FLOAT
        assert "ignored" not in convert_all_groups(scheme).precisions


def test_isolate_sources_adds_error_for_each_source(schemes):
    for scheme in schemes:
        assert measure_sqnr_db(scheme.isolate_sources([])) > 100
        for source in scheme.error_sources:
            assert 10 < measure_sqnr_db(scheme.isolate_sources([source])) < 100
