import numpy as np
import pytest

from worker.passes.harness import apply_rules, make_int64s


@pytest.mark.parametrize(
    "encoding",
    [
        "h = OneHot(x, depth, values)",
        "u = Unsqueeze(x, last) e = Equal(u, classes) h = Cast<to=1>(e)",
    ],
)
def test_one_hot_lookup_handles_out_of_range_indices(encoding):
    graph = f"g (int64[T] x) => (float[T,3] y) {{ {encoding} y = MatMul(h, w) }}"
    constants = {"depth": np.array(5), "values": [0.0, 1.0], "classes": np.arange(5)}
    feeds = [{"x": make_int64s(0, 4, 5, 99, -1, -5, -6)}]
    result = apply_rules(graph, feeds=feeds, w=(5, 3), last=make_int64s(-1), **constants)
    assert "Gather" in result.op_counts
    assert "MatMul" not in result.op_counts


def test_one_hot_lookup_skips_smoothed_values():
    graph = "g (int64[T] x) => (float[T,3] y) { h = OneHot(x, depth, values) y = MatMul(h, w) }"
    result = apply_rules(graph, depth=np.array(5), values=[0.1, 0.9], w=(5, 3))
    assert result.has_op_types("OneHot MatMul")


def test_tabulate_folds_elementwise_consumers_into_table():
    graph = """g (int64[N,T] x) => (float[N,T,3] y) {
        r = Gather(table, x) a = Add(r, b) s = Sigmoid(a) y = Mul(a, s) }"""
    assert apply_rules(graph, table=(6, 3), b=(1, 1, 3)).has_op_types("Gather")


def test_tabulate_skips_position_dependent_constant():
    graph = "g (int64[6] x) => (float[6,3] y) { r = Gather(table, x) y = Add(r, positions) }"
    assert apply_rules(graph, table=(6, 3), positions=(6, 3)).has_op_types("Gather Add")
