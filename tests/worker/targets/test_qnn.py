"""Optimization for the QNN target, verified on QNN's emulator."""

import onnx
import pytest

import onnxsmith
from worker.builders import make_model, make_samples
from worker.targets.helpers import (
    IMAGE_SAMPLES,
    get_failed_gates,
    list_fallback_op_types,
    make_image_model,
)

# QNN eliminates the two Casts, unless `explicit_truncation` replaces them.
TRUNCATING_MODEL = make_image_model("i = Cast<to=6>(x) f = Cast<to=1>(i) y = Conv(f, w)")


def test_real_runtime_gate_fails_without_plugin(optimize_without_plugins):
    original = make_image_model("y = Conv(x, w)")
    with pytest.raises(onnxsmith.GateError) as error_info:
        optimize_without_plugins(original, target="qnn", require={"real_runtime": True})
    assert error_info.value.report.evidence == "simulated"
    assert list(get_failed_gates(error_info.value.report)) == ["real_runtime"]


@pytest.mark.usefixtures("qnn_runtime")
def test_target_gate_reports_runtime_crash(optimize):
    original = make_image_model("y = AveragePool<kernel_shape=[3,3], pads=[2,2,2,2]>(x)")
    with pytest.raises(onnxsmith.GateError) as error_info:
        optimize(original, target="qnn", skip_rules=["average_by_conv", "keep_on_cpu"])
    assert "crashed" in get_failed_gates(error_info.value.report)["right_on_target"]


@pytest.mark.usefixtures("qnn_runtime")
def test_target_gate_withholds_model_that_is_incorrect_on_npu(optimize, tmp_path):
    with pytest.raises(onnxsmith.GateError) as error_info:
        optimize(TRUNCATING_MODEL, IMAGE_SAMPLES, target="qnn", skip_rules=["explicit_truncation"])
    (gate,) = error_info.value.report.gates
    assert (gate.name, gate.passed) == ("right_on_target", False)
    assert "QNN" in gate.detail
    assert "original" in gate.detail
    assert not (tmp_path / "out" / "model.onnx").exists()


@pytest.mark.usefixtures("qnn_runtime")
def test_target_check_compares_with_original_on_npu_when_rounding_dominates(optimize):
    # Near 30, FP16 has a spacing of 1/64, while the values vary by only 0.2.
    original = make_image_model("t = Sigmoid(x) y = Add(t, offset)", offset=30.0)
    target_check = optimize(original, IMAGE_SAMPLES, target="qnn").report.target_check
    assert target_check.against == "same_runtime"
    assert 20 < target_check.accuracy.sqnr_db < 40
    with pytest.raises(onnxsmith.GateError) as error_info:
        optimize(original, IMAGE_SAMPLES, target="qnn", budget={"min_sqnr_db": 60})
    assert "QNN" in get_failed_gates(error_info.value.report)["right_on_target"]


@pytest.mark.usefixtures("qnn_runtime")
def test_dynamic_axis_falls_back_until_shape_is_fixed(optimize):
    original = make_model(
        "g (float[batch,4,8,8] x) => (float[batch,4,6,6] y) { y = Conv(x, w) }", w=(4, 4, 3, 3)
    )
    with pytest.raises(onnxsmith.GateError, match="'batch' with 'shapes'") as error_info:
        optimize(original, target="qnn", require={"no_fallback": True})
    assert list(get_failed_gates(error_info.value.report)) == ["no_fallback"]
    assert error_info.value.report.placement.source == "runtime"
    assert not list_fallback_op_types(optimize(original, target="qnn", shapes={"batch": 1}))


def make_classifier_model():
    return make_model(
        """g (float[1,4,8,8] x) => (float[1,16] y) {
            a = Conv<pads=[1,1,1,1]>(x, w) r = Clip(a, zero, six) b = Conv(r, v) s = Add(b, r)
            h = HardSwish(s) f = Flatten(h) y = Gemm<transB=1>(f, m)
        }""",
        w=(8, 4, 3, 3),
        v=(8, 8, 1, 1),
        m=(16, 512),
        zero=0.0,
        six=6.0,
    )


@pytest.mark.usefixtures("qnn_runtime")
@pytest.mark.parametrize(
    ("min_sqnr_db", "expected_dtype"), [(20, onnx.TensorProto.UINT8), (36, onnx.TensorProto.UINT16)]
)
def test_int8_plan_leaves_only_io_conversions_on_cpu(optimize, min_sqnr_db, expected_dtype):
    result = optimize(
        make_classifier_model(),
        make_samples(64, x=(1, 4, 8, 8)),
        target="qnn",
        precision="int8",
        budget={"min_sqnr_db": min_sqnr_db},
        require={"no_fallback": True, "real_runtime": True},
        measure_latency=True,
    )
    report = result.report
    assert expected_dtype in {tensor.data_type for tensor in result.model.graph.initializer}
    assert report.target_check.accuracy.sqnr_db >= min_sqnr_db
    assert report.target_check.is_emulated
    assert report.latency is None
    assert report.summary.speedup is None
