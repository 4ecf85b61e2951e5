import pytest

from worker.passes.harness import apply_rules, make_int64s


@pytest.mark.parametrize(
    ("axis", "leading_dims", "expected_count"),
    [(2, "n, two, three", 0), (1, "n, three, two", 1)],
    ids=["repeat_interleave", "tile"],
)
def test_share_repeated_heads_requires_consecutive_copies(axis, leading_dims, expected_count):
    graph = f"""g (float[N,6,T,4] q, float[N,2,P,4] past, float[N,2,T,4] new)
        => (float[N,6,T,?] y) {{
        k = Concat<axis=2>(past, new) n = Shape<end=1>(k) trailing = Shape<start=2>(k)
        u = Unsqueeze(k, axis) expanded = Concat<axis=0>({leading_dims}, trailing)
        e = Expand(u, expanded) merged = Concat<axis=0>(n, six, trailing) r = Reshape(e, merged)
        t = Transpose<perm=[0,1,3,2]>(r) s = Mul(t, scale) y = MatMul(q, s) }}"""
    sizes = {"two": make_int64s(2), "three": make_int64s(3), "six": make_int64s(6)}
    result = apply_rules(graph, scale=0.5, axis=make_int64s(axis), **sizes)
    assert result.op_counts["Expand"] == expected_count
