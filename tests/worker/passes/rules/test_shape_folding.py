import numpy as np
import onnx
import pytest

from worker.builders import make_model
from worker.passes.harness import (
    INDEX_CONSTANTS,
    MATRIX_GRAPH,
    apply_rules,
    generate_feeds,
    make_int64s,
)


def test_fold_shapes_folds_static_dimension_beside_dynamic_one():
    body = "{ s = Shape(x) n = Gather(s, i1) f = Cast<to=1>(n) y = Pow(f, x) }"
    assert apply_rules(MATRIX_GRAPH + body, **INDEX_CONSTANTS).has_op_types("Pow")


def test_fold_shapes_ignores_declared_value_info():
    model = make_model("g (float[N,8] x) => (int64[2] y) { a = Relu(x) y = Shape(a) }")
    value_info = onnx.helper.make_tensor_value_info("a", onnx.TensorProto.FLOAT, [2, 8])
    model.graph.value_info.append(value_info)
    assert apply_rules(model).has_op_types("Shape")


def test_fold_shapes_keeps_shape_of_growing_loop_state():
    graph = """g (float[1] x, int64 trip_count) => (float[?] y) {
        y = Loop(trip_count, always, x) <body = b (int64 i, bool cond_in, float[?] s)
            => (bool cond_out, float[?] next) {
            cond_out = Identity(cond_in)
            n = Shape(s) f = Cast<to=1>(n) next = Concat<axis=0>(s, f) }> }"""
    assert apply_rules(graph, always=np.array(True)).op_counts["Shape"] == 1


def test_constant_reshape_copies_dynamic_dimensions():
    graph = """g (float[N,T,8] x) => (float[N,T,2,4] y) {
        s = Shape(x) n = Gather(s, i0) t = Gather(s, i1) target = Concat<axis=0>(n, t, heads)
        a = Reshape(x, target) b = Tanh(x) c = Reshape(b, target) y = Add(a, c) }"""
    result = apply_rules(graph, heads=make_int64s(2, 4), **INDEX_CONSTANTS)
    assert result.has_op_types("Reshape Tanh Reshape Add")


@pytest.mark.parametrize("dynamic_marker", ["dim_param", "negative dim_value"])
def test_constant_reshape_never_hardcodes_dynamic_dimensions(dynamic_marker):
    graph = """g (float[N,2,H,W] x) => (float[?,2,?,?] y) {
        s = Shape(x) n = Gather(s, i0) h = Gather(s, i2) w = Gather(s, i3) area = Mul(h, w)
        flat = Concat<axis=0>(n, i2, area) a = Reshape(x, flat) b = Softmax(a)
        swapped = Concat<axis=0>(n, i2, w, h) y = Reshape(b, swapped) }"""
    model = make_model(graph, **INDEX_CONSTANTS)
    feeds = generate_feeds(model)
    for dim in model.graph.input[0].type.tensor_type.shape.dim:
        if dim.dim_param and dynamic_marker == "negative dim_value":
            dim.dim_value = -1
    assert apply_rules(model, feeds=feeds).op_counts["Shape"] == 1


def test_constant_reshape_keeps_supporting_empty_input():
    graph = """g (float[P,T,4] x) => (float[P,?] y) {
        s = Shape(x) p = Gather(s, i0) t = Gather(s, i1) n = Mul(t, four)
        target = Concat<axis=0>(p, n) y = Reshape(x, target) }"""
    assert apply_rules(graph, four=make_int64s(4), **INDEX_CONSTANTS).op_counts["Reshape"] == 1


@pytest.mark.parametrize(("second_inputs", "expected_count"), [("new, past", 1), ("past, past", 2)])
def test_share_sizes_merges_only_equal_symbolic_lengths(second_inputs, expected_count):
    graph = f"""g (float[P,4] past, float[T,4] new) => (int64[2] y) {{
        a = Concat<axis=0>(past, new) b = Concat<axis=0>({second_inputs})
        s = Shape(a) t = Shape(b) y = Max(s, t) }}"""
    assert apply_rules(graph).op_counts["Shape"] == expected_count
