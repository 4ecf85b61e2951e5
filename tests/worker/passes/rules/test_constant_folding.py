import numpy as np
import pytest

from worker.passes.harness import MATRIX_GRAPH, apply_rules, make_int64s


def test_fold_constants_evaluates_arithmetic_on_weights():
    body = "{ t = Transpose(w) s = Tanh(t) y = MatMul(x, s) }"
    assert apply_rules(MATRIX_GRAPH + body, w=(8, 8)).has_op_types("MatMul")


@pytest.mark.parametrize(
    "expansion", ["Tile(w, repeats)", "Expand(row, shape)", "ConstantOfShape(shape)"]
)
def test_fold_constants_declines_output_much_larger_than_inputs(expansion):
    graph = f"g (float[200,1] x) => (float[200,200] y) {{ large = {expansion} y = Max(x, large) }}"
    result = apply_rules(
        graph, w=(2, 2), repeats=make_int64s(100, 100), row=(200,), shape=make_int64s(200, 200)
    )
    assert "160,000 bytes" in result.get_decline_reasons("fold_constants")
    assert result.model.ByteSize() < 2000


def test_fold_constants_declines_copy_of_shared_weight():
    graph = """g (float[N,64] x) => (float[N,64] y) {
        a = MatMul(x, w) b = Tanh(a) t = Transpose(w) y = MatMul(b, t) }"""
    result = apply_rules(graph, w=(64, 64))
    # The size of the copy, minus the 32 bytes credited for the removed node.
    assert f"{64 * 64 * 4 - 32:,} bytes" in result.get_decline_reasons("fold_constants")
    assert len(result.model.graph.initializer) == 1


def test_fold_constants_folds_all_slices_of_a_weight_together():
    graph = """g (float[N,64] x) => (float[N,64] y) {
        u = Gather(w, first) v = Gather(w, second)
        a = MatMul(x, u) b = Tanh(a) y = MatMul(b, v) }"""
    result = apply_rules(graph, w=(2, 64, 64), first=np.array(0), second=np.array(1))
    assert result.has_op_types("MatMul Tanh MatMul")


def test_fold_constants_folds_range_with_vector_inputs():
    # The runtime accepts such a Range only while it cannot infer its size.
    graph = """g (float[4] x) => (float[4] y) {
        n = Shape(x) limit = Max(n, n) r = Range(zero, limit, one)
        f = Cast<to=1>(r) y = Max(x, f) }"""
    assert apply_rules(graph, zero=np.array(0), one=np.array(1)).has_op_types("Max")


@pytest.mark.parametrize("weight_node", ["Identity(d)", "Transpose(d)"])
def test_fold_constants_keeps_weights_quantized(weight_node):
    graph = f"""g (float[N,64] x) => (float[N,64] y) {{
        d = DequantizeLinear<axis=0>(quantized, scales) w = {weight_node}
        a = MatMul(x, w) y = Mul(a, two) }}"""
    quantized = np.random.default_rng(0).integers(-127, 128, (64, 64), np.int8)
    result = apply_rules(graph, quantized=quantized, scales=(64,), two=2.0)
    assert "folding DequantizeLinear" in result.get_decline_reasons("fold_constants")
    assert result.model.ByteSize() < 1.5 * quantized.nbytes
