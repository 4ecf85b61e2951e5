"""Legalization of clamps and hard activations."""

import numpy as np
import pytest

from worker.targets.helpers import (
    get_applied_rules,
    list_clip_bounds,
    list_fallback_op_types,
    make_image_model,
)


@pytest.mark.parametrize("clamp", ["Clip(c, , bound)", "Clip(c, bound)", "Min(c, bound)"])
def test_fusable_clamp_produces_clip_with_both_bounds(optimize, clamp):
    result = optimize(make_image_model(f"c = Conv(x, w) y = {clamp}", bound=0.5), target="xnnpack")
    (bounds,) = list_clip_bounds(result.model)
    assert len(bounds) == 2
    assert 0.5 in bounds
    assert np.isfinite(bounds).all()
    assert not list_fallback_op_types(result)


def test_unfusable_clamp_replaces_relu_when_conv_has_another_consumer(optimize):
    original = make_image_model("c = Conv(x, w) r = Relu(c) y = Mul(r, c)")
    assert optimize(original, target="xnnpack").operators == {"Conv": 1, "Max": 1, "Mul": 1}


def test_relu6_forms_avoids_litert_fallback(optimize):
    original = make_image_model(
        """c = Conv(x, w) a = HardSigmoid(c) b = Clip(c, zero, one)
        g = HardSigmoid<alpha=0.16666667>(c) h = Mul(c, g)""",
        "a b h",
        opset=13,
        zero=0.0,
        one=1.0,
    )
    result = optimize(original, target="litert")
    assert list_clip_bounds(result.model) == [(0, 6), (0, 6)]
    assert (result.operators["HardSwish"], result.operators["HardSigmoid"]) == (1, 0)
    assert not list_fallback_op_types(result)


@pytest.mark.parametrize(
    ("skipped_rules", "expected_rule"),
    [([], "fit_opset"), (["fit_opset"], "spell_out_hard_sigmoid")],
)
def test_hard_sigmoid_stays_on_webgpu_at_opset_22(
    webgpu_runtime, optimize, skipped_rules, expected_rule
):
    original = make_image_model("y = HardSigmoid(x)", opset=22)
    assert webgpu_runtime.list_cpu_op_types(original) == ["HardSigmoid"]
    result = optimize(original, target="webgpu", skip_rules=skipped_rules)
    assert get_applied_rules(result) == {expected_rule}
    assert not list_fallback_op_types(result)
    assert result.report.placement.source == "runtime"
