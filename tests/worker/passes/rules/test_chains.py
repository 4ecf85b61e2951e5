import numpy as np
import onnx
import pytest

from worker.passes.harness import MATRIX_GRAPH, apply_rules, make_int64s


@pytest.mark.parametrize(
    ("intermediate_type", "is_lossless"),
    [
        (onnx.TensorProto.DOUBLE, True),
        (onnx.TensorProto.INT32, False),
        (onnx.TensorProto.FLOAT16, False),
    ],
)
def test_merge_casts_cancels_round_trip_only_if_lossless(intermediate_type, is_lossless):
    body = f"{{ [first_cast] a = Cast<to={intermediate_type}>(x) b = Cast<to=1>(a) y = Relu(b) }}"
    result = apply_rules(MATRIX_GRAPH + body)
    assert result.has_op_types("Relu" if is_lossless else "Cast Cast Relu")
    assert ("'first_cast'" in result.get_decline_reasons("merge_casts")) != is_lossless


def test_merge_casts_keeps_int32_round_trip_through_float32():
    graph = "g (int32[1] x) => (int32[1] y) { a = Cast<to=1>(x) y = Cast<to=6>(a) }"
    feeds = [{"x": np.array([2**24 + 1], np.int32)}]
    assert apply_rules(graph, feeds=feeds).has_op_types("Cast Cast")


@pytest.mark.parametrize(
    ("first_window", "second_window", "expected_count"),
    [((1, 7, 1), (1, 99, 2), 1), ((2, 4, 1), (1, 5, 1), 1), ((0, -1, 1), (-2, 99, 1), 2)],
)
def test_merge_slices_requires_non_negative_bounds_on_dynamic_axis(
    first_window, second_window, expected_count
):
    graph = """g (float[W] x) => (float[?] y) {
        s = Slice(x, a, b, axis, c) y = Slice(s, d, e, axis, f) }"""
    bounds = dict(zip("abcdef", map(make_int64s, first_window + second_window), strict=True))
    assert apply_rules(graph, axis=make_int64s(0), **bounds).op_counts == {"Slice": expected_count}


@pytest.mark.parametrize(("axis", "z_shape", "expected_count"), [(0, "4,2", 1), (1, "2,4", 2)])
def test_merge_concats_requires_same_axis(axis, z_shape, expected_count):
    graph = f"""g (float[2,2] x, float[{z_shape}] z) => (float[?,?] y) {{
        a = Concat<axis={axis}>(x, x) y = Concat<axis=0>(a, z) }}"""
    assert apply_rules(graph).op_counts == {"Concat": expected_count}


def test_merge_affine_composes_arithmetic_chain():
    body = "{ a = Mul(x, p) b = Sub(q, a) c = Div(b, p) d = Neg(c) y = Add(d, p) }"
    assert apply_rules(MATRIX_GRAPH + body, p=3.0, q=(8,)).has_op_types("Add")


def test_merge_affine_keeps_rounding_by_large_constant():
    body = "{ a = Add(x, offset) y = Sub(a, offset) }"
    assert apply_rules(MATRIX_GRAPH + body, offset=1.5 * 2**23).has_op_types("Add Sub")


def test_merge_affine_keeps_integer_division():
    graph = "g (int64[N] x) => (int64[N] y) { a = Div(x, two) y = Mul(a, two) }"
    assert apply_rules(graph, two=np.array(2)).has_op_types("Div Mul")
