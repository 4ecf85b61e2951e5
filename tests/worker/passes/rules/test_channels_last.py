import pytest

from worker.passes.harness import apply_rules

UNCHANGED_OPS = "Conv Transpose Sigmoid Mul Transpose Add Transpose"


@pytest.mark.parametrize(
    ("permutation", "extra_outputs", "expected_ops"),
    [
        ("0,3,1,2", "", "Conv Sigmoid Mul Add"),
        ("0,3,2,1", "", UNCHANGED_OPS),
        ("0,3,1,2", ", float[?,?,?,?] s", UNCHANGED_OPS),
    ],
    ids=["inverse", "not inverse", "intermediate output"],
)
def test_transposes_around_elementwise_cancels_only_inverse_pairs(
    permutation, extra_outputs, expected_ops
):
    graph = f"""g (float[N,4,4,4] x) => (float[?,?,?,?] y {extra_outputs}) {{
        a = Conv(x, w) t = Transpose<perm=[0,2,3,1]>(a) b = Add(t, bias) s = Sigmoid(b)
        m = Mul(b, s) u = Transpose<perm=[0,2,3,1]>(x) r = Add(m, u)
        y = Transpose<perm=[{permutation}]>(r) }}"""
    assert apply_rules(graph, w=(4, 4, 1, 1), bias=(4,)).has_op_types(expected_ops)
