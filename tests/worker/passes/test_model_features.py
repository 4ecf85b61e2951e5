"""Optimize models that use uncommon ONNX features, through the whole pipeline."""

import numpy as np
import pytest

from worker.builders import count_operators, make_model, make_samples
from worker.passes.harness import MATRIX_GRAPH, optimize_losslessly


def test_report_lists_changes_and_declined_matches_by_node_name(optimize):
    body = """{ [dense] a = MatMul(x, w) [double] b = Mul(a, s)
        [gate] c = HardSigmoid(b) [gated] y = Mul(b, c) }"""
    report = optimize_losslessly(optimize, make_model(MATRIX_GRAPH + body, w=(8, 8), s=2.0)).report
    (change,) = report.changes
    assert (change.rule, change.origins) == ("fold_affine_backward", ["dense", "double"])
    assert [node.name for node in change.after] == ["dense"]
    (declined,) = report.declined
    assert (declined.rule, declined.node) == ("hard_swish", "gated")


def test_rules_do_not_fold_overridable_initializer(optimize):
    graph = "g (float[N,8] x, float[8] s) => (float[N,8] y) { a = MatMul(x, w) y = Mul(a, s) }"
    model = make_model(graph, w=(8, 8), s=np.ones(8, np.float32))
    assert optimize_losslessly(optimize, model).operators == {"MatMul": 1, "Mul": 1}


def test_rules_fold_initializers_listed_as_inputs_in_ir_version_3(optimize):
    graph = """g (float[N,8] x, float[8,8] w, float s) => (float[N,8] y) {
        a = MatMul(x, w) y = Mul(a, s) }"""
    model = make_model(graph, opset=8, ir_version=3, w=(8, 8), s=2.0)
    result = optimize_losslessly(optimize, model, make_samples(2, x=(3, 8)))
    assert result.operators == {"MatMul": 1}


def test_rules_preserve_initializer_that_is_a_graph_output(optimize):
    graph = "g (float[N,8] x) => (float[N,8] y, float[8] s) { a = MatMul(x, w) y = Mul(a, s) }"
    model = make_model(graph, w=(8, 8), s=(8,))
    assert optimize_losslessly(optimize, model).operators == {"MatMul": 1}


def test_rules_use_attributes_of_each_function_call(optimize):
    body = """{ a = local.Leak<slope=0.1>(x) b = local.Leak<slope=0.6>(x) y = Add(a, b) }
        <domain: "local", opset_import: ["": 17]>
        Leak <slope> (v) => (r) { i = Identity(v) r = LeakyRelu<alpha: float = @slope>(i) }"""
    model = make_model(MATRIX_GRAPH + body)
    model.opset_import.add(domain="local", version=1)
    assert optimize_losslessly(optimize, model).operators == {"LeakyRelu": 2, "Add": 1}


@pytest.mark.parametrize(
    "random_nodes",
    [
        "p = RandomNormal<shape=[8]>() q = RandomNormal<shape=[8]>()",
        "p = RandomUniformLike(w) q = RandomUniformLike(w)",
        "p = Dropout(w, half, training) q = Dropout(x, half, training)",
    ],
)
def test_rules_neither_fold_nor_merge_random_nodes(optimize, random_nodes):
    graph = f"{MATRIX_GRAPH} {{ {random_nodes} n = Sub(p, q) y = Add(x, n) }}"
    model = make_model(graph, w=(8,), half=0.5, training=np.array(True))
    result = optimize(model)
    assert result.operators == count_operators(model)
    assert not result.report.rolled_back


def test_common_subexpressions_distinguishes_string_constants(optimize):
    graph = """g (string[N] x) => (bool[N] y) {
        p = Constant<value = string[1] {"thé"}>() q = Constant<value = string[1] {"thè"}>()
        r = Identity(q) a = Equal(x, p) b = Equal(x, r) y = Xor(a, b) }"""
    feeds = [{"x": np.array(["thé", "thè", "tea"], object)}]
    result = optimize_losslessly(optimize, make_model(graph, opset=19, ir_version=9), feeds)
    assert result.operators == {"Equal": 2, "Xor": 1}


def test_no_ops_removes_identity_of_sequence(optimize):
    body = """{ empty = SequenceEmpty() a = Identity(x) sequence = SequenceInsert(empty, a)
        b = Identity(sequence) y = ConcatFromSequence<axis=0>(b) }"""
    assert (
        "Identity" not in optimize_losslessly(optimize, make_model(MATRIX_GRAPH + body)).operators
    )


def test_rules_keep_opset_import_of_other_domain(optimize):
    body = "{ a = ai.onnx.ml.Scaler<offset=[0.5], scale=[2.0]>(x) b = MatMul(a, w) y = Neg(b) }"
    model = make_model(MATRIX_GRAPH + body, w=(8, 8))
    model.opset_import.add(domain="ai.onnx.ml", version=1)
    assert optimize_losslessly(optimize, model).operators == {"Scaler": 1, "MatMul": 1}


def test_optimize_gives_unnamed_nodes_unique_names(optimize):
    body = "{ a = MatMul(x, w) b = Mul(a, s) c = Tanh(b) d = MatMul(c, w) y = Div(d, s) }"
    result = optimize_losslessly(optimize, make_model(MATRIX_GRAPH + body, w=(8, 8), s=2.0))
    names = [node.name for node in result.model.graph.node]
    assert len(set(names) - {""}) == len(names) == 3


@pytest.mark.parametrize("mask_value", [-np.inf, np.finfo(np.float32).min])
def test_rules_preserve_outputs_with_extreme_mask_values(optimize, mask_value):
    graph = """g (float[N,8] x, bool[N,8] keep) => (float[N,8] y) { a = MatMul(x, w)
        p = Where(keep, zero, mask_value) b = Add(a, p) c = Mul(b, half) y = Softmax(c) }"""
    model = make_model(graph, w=(8, 8), zero=0.0, half=0.5, mask_value=float(mask_value))
    optimize_losslessly(optimize, model)
