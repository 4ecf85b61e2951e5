"""Dimensions that share a name, one of which is 1 in production and broadcasts."""

from itertools import product

import numpy as np
import pytest

from onnxsmith.graph.symbolic_dims import broadcast_dims, create_broadcast_symbol
from onnxsmith.runtimes.base import SessionError
from worker.builders import make_model, make_samples, run_model

GRAPHS = {
    "expand": "n = Shape(a) e = Expand(b, n) y = Concat<axis=0>(a, e, c)",
    "shared_shape": """s = Add(b, a) t = Add(s, c) n = Shape(t) m = Shape(b)
        both = Concat<axis=0>(n, m) y = Cast<to=1>(both)""",
    "jointly_one": """u = Unsqueeze(b, axis) v = Unsqueeze(c, axis) pair = Concat<axis=1>(u, v)
        w = Unsqueeze(a, axis) n = Shape(w) e = Expand(pair, n) all = Concat<axis=1>(w, e)
        y = ReduceMean<axes=[1], keepdims=0>(all)""",
}


@pytest.mark.parametrize("sample_size", [1, 2])
@pytest.mark.parametrize("dimension", ["N", "?"])
@pytest.mark.parametrize("graph", GRAPHS)
def test_optimize_matches_original_when_dimension_broadcasts(
    optimize, graph, dimension, sample_size
):
    original = make_model(
        f"g (float[N] a, float[N] b, float[N] c) => (float[M] y) {{ {GRAPHS[graph]} }}",
        axis=np.array([1]),
    )
    for graph_input in original.graph.input:
        graph_input.type.tensor_type.shape.dim[0].dim_param = dimension
    result = optimize(original, make_samples(4, a=sample_size, b=sample_size, c=sample_size))
    accepted_count = 0
    for a_size, b_size, c_size in product((1, 3), repeat=3):
        [feed] = make_samples(1, a=a_size, b=b_size, c=c_size)
        try:
            [expected] = run_model(original, feed)
        except SessionError:
            continue
        accepted_count += 1
        np.testing.assert_allclose(
            run_model(result.model, feed)[0], expected, rtol=1e-5, strict=True
        )
    assert accepted_count > 2


def test_broadcast_dims_matches_numpy_in_every_pattern():
    def get_size(pattern_mask, pattern_index):
        return 1 if pattern_mask >> pattern_index & 1 else 5

    symbols = {create_broadcast_symbol("N", mask): mask for mask in range(8)}
    for left, right, index in product(symbols, symbols, range(3)):
        [result] = broadcast_dims([(left,), (right,)])
        left_size = get_size(symbols[left], index)
        right_size = get_size(symbols[right], index)
        expected = np.broadcast_shapes(left_size, right_size)
        assert (get_size(symbols[result], index),) == expected
