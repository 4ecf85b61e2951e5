import numpy as np
import pytest

from worker.passes.harness import MATRIX_GRAPH, apply_rules, make_int64s

CONSTANTS = {
    "zero": 0.0,
    "one": 1.0,
    "always": np.array(True),
    "zero_pads": make_int64s(0, 0, 0, 0),
    "eight": make_int64s(8),
    "start": make_int64s(0),
    "last": make_int64s(-1),
}


@pytest.mark.parametrize(
    "no_op",
    [
        "Identity(x)",
        "Dropout(x)",
        "Add(zero, x)",
        "Div(x, one)",
        "Pow(x, one)",
        "Cast<to=1>(x)",
        "Clip(x)",
        "Concat<axis=0>(x)",
        "Expand(x, eight)",
        "Flatten(x)",
        "Pad(x, zero_pads)",
        "Slice(x, start, eight, last)",
        "Where(always, x, one)",
    ],
)
def test_no_ops_removes_node_that_returns_its_input(no_op):
    graph = f"{MATRIX_GRAPH} {{ a = {no_op} y = Relu(a) }}"
    assert apply_rules(graph, **CONSTANTS).has_op_types("Relu")


def test_no_ops_keeps_add_of_zeros_that_broadcasts():
    graph = "g (float[N,8] x) => (float[2,N,8] y) { y = Add(x, zeros) }"
    assert apply_rules(graph, zeros=np.zeros((2, 1, 1), np.float32)).has_op_types("Add")


def test_no_ops_keeps_sub_with_zero_minuend():
    assert apply_rules(MATRIX_GRAPH + "{ y = Sub(zero, x) }", zero=0.0).has_op_types("Sub")


def test_no_ops_keeps_identity_between_graph_input_and_output():
    assert apply_rules(MATRIX_GRAPH + "{ y = Identity(x) }").has_op_types("Identity")
