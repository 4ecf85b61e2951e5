"""Optimization for the WebGPU target, verified on its execution provider."""

import numpy as np
import pytest

from onnxsmith.model.saving import to_proto
from onnxsmith.numerics.emulation import emulate_float_format
from onnxsmith.reporting import overview
from onnxsmith.reporting.formatting import format_decibels
from worker.builders import make_model, make_samples, run_model
from worker.targets.helpers import (
    IMAGE_FEED,
    IMAGE_SAMPLES,
    convert_to_ir,
    list_fallback_op_types,
    make_image_model,
)

ACTIVATION_TEMPLATES = [
    "Relu({})",
    "Sigmoid({})",
    "Tanh({})",
    "Clip({}, low, high)",
    "Clip({}, , high)",
    "HardSigmoid({})",
    "HardSigmoid<alpha=0.45, beta=0.15>({})",
    "LeakyRelu({})",
    "HardSwish({})",
]
MATMUL_MODEL = make_model(
    "g (float[4,2000] x) => (float[4,16] y) { y = MatMul(x, w) }", w=(2000, 16)
)


def make_conv_activations_model():
    """Return a model with a separate Conv and output for each of `ACTIVATION_TEMPLATES`."""
    statements = []
    outputs = []
    weights = {}
    for index, template in enumerate(ACTIVATION_TEMPLATES):
        activation = template.format(f"c{index}")
        statements.append(f"c{index} = Conv(x, w{index}) y{index} = {activation}")
        outputs.append(f"y{index}")
        weights[f"w{index}"] = (4 + 4 * index, 4, 1, 1)
    return make_image_model(" ".join(statements), " ".join(outputs), low=-1.0, high=0.5, **weights)


@pytest.mark.usefixtures("webgpu_runtime")
@pytest.mark.parametrize(
    ("precision", "expected_plan", "min_sqnr_db"), [("fp32", "lossless", 100), ("fp16", "fp16", 40)]
)
def test_webgpu_fuses_every_activation_except_hard_swish(
    optimize, precision, expected_plan, min_sqnr_db
):
    original = make_conv_activations_model()
    result = optimize(original, IMAGE_SAMPLES, target="webgpu", precision=precision)
    assert result.operators["FusedConv"] == len(ACTIVATION_TEMPLATES) - 1
    assert result.operators["HardSwish"] == 1
    assert result.report.evidence == "target_runtime"
    assert result.report.target_check.accuracy.sqnr_db > min_sqnr_db
    assert result.report.summary.plan == expected_plan
    assert not list_fallback_op_types(result)


def test_webgpu_fails_on_fused_activation_without_parameters(webgpu_runtime):
    original = make_image_model('y = com.microsoft.FusedConv<activation="LeakyRelu">(x, w)')
    assert webgpu_runtime.execute_model(original, IMAGE_FEED).failure


@pytest.mark.usefixtures("webgpu_runtime")
def test_report_gives_cause_when_runtime_cannot_start(optimize, monkeypatch, tmp_path):
    monkeypatch.setenv("VK_ICD_FILENAMES", str(tmp_path / "missing_driver.json"))
    report = optimize(make_image_model("y = Conv(x, w)"), target="webgpu").report
    assert report.evidence == "simulated"
    assert any("WebGPU" in line and "adapter" in line for line in report.verdict)


@pytest.mark.parametrize("budget_db", [30, 55])
@pytest.mark.parametrize("target_name", ["portable", "webgpu"])
def test_fp16_headline_holds_on_webgpu_without_plugin(
    webgpu_runtime, optimize_without_plugins, target_name, budget_db
):
    spec = {"target": target_name, "precision": "fp16", "budget": {"min_sqnr_db": budget_db}}
    result = optimize_without_plugins(MATMUL_MODEL, make_samples(x=(4, 2000)), **spec)
    assert result.report.optimized.size_bytes < 0.55 * result.report.original.size_bytes
    feed = make_samples(1, seed=5, x=(4, 2000))[0]
    (expected,) = run_model(MATMUL_MODEL, feed)
    (actual,) = webgpu_runtime.compute_outputs(result.model, feed)
    actual_db = 20 * np.log10(expected.std() / np.std(actual - expected))
    assert actual_db > max(budget_db, result.report.summary.sqnr_db - 2)


@pytest.mark.usefixtures("webgpu_runtime")
def test_headline_states_target_sqnr_when_lower_than_cpu_sqnr(optimize):
    report = optimize(MATMUL_MODEL, make_samples(x=(4, 2000)), target="webgpu").report
    target_sqnr_db = report.target_check.accuracy.sqnr_db
    assert report.summary.sqnr_db == target_sqnr_db < report.accuracy.sqnr_db
    assert f"{target_sqnr_db:.1f} dB" in report.summary.headline
    assert overview.build_metric_cards(report)[-1].value == format_decibels(target_sqnr_db)


def test_fp16_emulation_equals_webgpu_on_elementwise_chain(webgpu_runtime, tmp_path):
    fp16_model = make_model(
        """g (float16[4096] x) => (float16[4096] y) {
            a = Mul(x, thousand) b = Add(a, third) c = Mul(b, thousandth) d = Sub(c, x)
            e = Abs(d) y = Add(e, c)
        }""",
        thousand=np.float16(1000),
        third=np.float16(1 / 3),
        thousandth=np.float16(0.001),
    )
    emulated_model = to_proto(emulate_float_format(convert_to_ir(fp16_model, tmp_path)))
    feed = {"x": np.random.default_rng(0).uniform(1, 100, 4096).astype(np.float16)}
    (expected,) = webgpu_runtime.compute_outputs(fp16_model, feed)
    assert np.isinf(expected).any()
    assert np.isfinite(expected).any()
    assert np.array_equal(run_model(emulated_model, feed)[0], expected)
    # Without emulation, the CPU execution provider hides both the overflow and the rounding.
    assert np.isfinite(run_model(fp16_model, feed)[0]).all()
