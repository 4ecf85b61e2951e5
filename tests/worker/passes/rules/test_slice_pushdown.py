import numpy as np
import onnx
import pytest

from worker.passes.harness import INDEX_CONSTANTS, apply_rules

CONSTANTS = {"v": (8, 8), "w": (8, 8), "gain": (8,), "first": np.array(0), "last": np.array(-1)}


def rewrite_sequence_model(body, outputs="float[N,8] y", **constants):
    return apply_rules(f"g (float[N,T,8] x) => ({outputs}) {{ {body} }}", **CONSTANTS, **constants)


def get_matmul_token_counts(result):
    """Return the size of axis 1 in the output of each MatMul."""
    graph = onnx.shape_inference.infer_shapes(result.model).graph
    types = {value.name: value.type for value in (*graph.value_info, *graph.output)}
    outputs = [node.output[0] for node in graph.node if node.op_type == "MatMul"]
    dims = [types[output].tensor_type.shape.dim[1] for output in outputs]
    return [dim.dim_param or dim.dim_value for dim in dims]


@pytest.mark.parametrize("index", ["first", "last"])
def test_narrow_early_computes_only_gathered_token(index):
    body = f"""a = MatMul(x, v) b = Tanh(a) c = MatMul(b, w) d = Add(c, x)
        e = LayerNormalization(d, gain) y = Gather<axis=1>(e, {index})"""
    assert get_matmul_token_counts(rewrite_sequence_model(body)) == [1, 1]


def test_narrow_early_keeps_all_attention_keys():
    body = """q = MatMul(x, v) k = MatMul(x, w) t = Transpose<perm=[0,2,1]>(k)
        s = MatMul(q, t) p = Softmax(s) m = MatMul(p, x) y = Gather<axis=1>(m, first)"""
    assert sorted(get_matmul_token_counts(rewrite_sequence_model(body)), key=str) == [1, 1, 1, "T"]


def test_narrow_early_moves_slice_upstream():
    body = "a = MatMul(x, v) b = Tanh(a) y = Slice(b, i1, i3, i1)"
    result = rewrite_sequence_model(body, "float[N,?,8] y", **INDEX_CONSTANTS)
    assert result.model.graph.node[0].op_type == "Slice"


def test_narrow_early_stops_at_node_that_mixes_positions():
    body = "a = MatMul(x, v) b = Softmax<axis=1>(a) c = MatMul(b, w) y = Gather<axis=1>(c, first)"
    assert get_matmul_token_counts(rewrite_sequence_model(body)) == ["T", 1]


def test_narrow_early_stops_at_graph_output():
    body = "a = MatMul(x, v) b = Tanh(a) c = MatMul(b, w) y = Gather<axis=1>(c, first)"
    result = rewrite_sequence_model(body, "float[N,8] y, float[N,T,8] b")
    assert get_matmul_token_counts(result) == ["T", 1]
