"""Tensors whose range grows with the sequence length."""

import numpy as np
import pytest

from onnxsmith.numerics.unobserved_ranges import find_length_dependent_values
from worker.builders import compute_sqnr_db, make_model, make_samples
from worker.numerics.graphs import CONSTANTS, infer_graph
from worker.precision.networks import get_precisions


@pytest.mark.parametrize(
    ("nodes", "is_length_dependent"),
    [
        ("t = Transpose<perm=[1,0]>(x) y = MatMul(t, x)", True),
        ('y = Einsum<equation="sa,sb->ab">(x, x)', True),
        ('y = Einsum<equation="...a,ab->...b">(x, w)', False),
        ("norm = ReduceL2<axes=[1]>(x) unit = Div(x, norm) y = ReduceSum(unit, start)", True),
        ("p = Softmax<axis=1>(x) y = ReduceSum(p, start)", True),
        ("p = Softmax<axis=0>(x) weighted = Mul(p, x) y = ReduceSum(weighted, start)", False),
        ("e = Exp(x) total = ReduceSum(e, start) p = Div(e, total) y = ReduceSum(p, start)", False),
        ("y = ReduceSum(x, last_axis)", False),
    ],
)
def test_find_length_dependent_values_selects_unnormalized_sums(nodes, is_length_dependent):
    proto = make_model(f"g (float[S,8] x) => (float[A,B] y) {{ {nodes} }}", w=(8, 8), **CONSTANTS)
    graph = infer_graph(proto)
    assert (graph.outputs[0] in find_length_dependent_values(graph)) == is_length_dependent


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_optimize_keeps_accuracy_when_sum_over_dynamic_axis_grows(optimize, precision):
    original = make_model(
        """g (float[N,16,S] x) => (float[N,16,1] y) {
            [first] a = Conv(x, w1) r = Relu(a) total = ReduceSum(r, last_axis)
            [second] y = Conv(total, w2)
        }""",
        w1=(16, 16, 1),
        w2=(16, 16, 1),
        last_axis=np.array([-1]),
    )
    result = optimize(original, make_samples(8, scale=100, x=(1, 16, 32)), precision=precision)
    assert compute_sqnr_db(original, result.model, make_samples(1, scale=100, x=(1, 16, 3200))) > 20
    assert get_precisions(result)["first"] != "fp32"
