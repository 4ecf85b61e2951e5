"""The list of legalization rules, and the handling of a rule that fails."""

from dataclasses import replace

import pytest

import onnxsmith
from onnxsmith.passes import legalization
from onnxsmith.targets import list_targets
from worker.builders import make_model


def test_legalization_rules_equal_those_that_targets_request():
    requested_ids = {rule_id for target in list_targets() for rule_id in target.legalization_rules}
    assert requested_ids == {rule.id for rule in legalization.LEGALIZATION_RULES}


def raise_key_error(node, context):
    raise KeyError("axis")


def replace_with_max_pool(node, context):
    result = context.add_op("GlobalMaxPool", *node.inputs)
    context.replace_value(node.outputs[0], result, "an incorrect rewrite")


@pytest.mark.parametrize("rewrite_function", [raise_key_error, replace_with_max_pool])
def test_target_gate_fails_when_legalization_rule_is_broken(
    optimize, monkeypatch, rewrite_function
):
    rule_id = "global_pool_as_window"
    patched_rules = [
        replace(rule, apply=rewrite_function) if rule.id == rule_id else rule
        for rule in legalization.LEGALIZATION_RULES
    ]
    monkeypatch.setattr(legalization, "LEGALIZATION_RULES", patched_rules)
    original = make_model("g (float[1,4,6,6] x) => (float[1,4,1,1] y) { y = GlobalAveragePool(x) }")
    with pytest.raises(onnxsmith.GateError, match=rule_id) as error_info:
        optimize(original, target="xnnpack")
    assert [gate.name for gate in error_info.value.report.gates] == ["right_on_target"]
    assert optimize(original, target="xnnpack", skip_rules=[rule_id]).report.status == "verified"
