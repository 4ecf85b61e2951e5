import numpy as np
import pytest

from worker.passes.harness import MATRIX_GRAPH, apply_rules


def test_dead_code_removes_unused_nodes_and_weights():
    result = apply_rules(MATRIX_GRAPH + "{ y = Relu(x) a = MatMul(x, w) b = Tanh(a) }", w=(8, 8))
    assert result.has_op_types("Relu")
    assert not result.model.graph.initializer


def test_common_subexpressions_compares_small_constants_by_value():
    body = "{ a = Pow(x, p) b = Pow(x, q) y = Add(a, b) }"
    assert apply_rules(MATRIX_GRAPH + body, p=2.0, q=2.0).has_op_types("Pow Add")


def test_common_subexpressions_keeps_nodes_with_different_attributes():
    body = "{ a = Elu<alpha=1.0>(x) b = Elu<alpha=2.0>(x) y = Add(a, b) }"
    assert apply_rules(MATRIX_GRAPH + body).has_op_types("Elu Elu Add")


def test_common_subexpressions_keeps_both_output_names():
    graph = "g (float[N,8] x) => (float[N,8] y, float[N,8] z) { y = Tanh(x) z = Tanh(x) }"
    assert apply_rules(graph).has_op_types("Tanh Identity")


@pytest.mark.parametrize(("last_element", "expected_count"), [(1.0, 1), (2.0, 2)])
def test_duplicate_weights_requires_all_elements_equal(last_element, expected_count):
    first_weight = np.ones((8, 8), np.float32)
    second_weight = first_weight.copy()
    second_weight[-1, -1] = last_element
    body = "{ a = MatMul(x, v) b = Tanh(a) y = MatMul(b, w) }"
    result = apply_rules(MATRIX_GRAPH + body, v=first_weight, w=second_weight)
    assert len(result.model.graph.initializer) == expected_count
