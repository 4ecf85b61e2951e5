import numpy as np
import pytest

from onnxsmith.runtimes.base import SessionError
from worker.builders import make_model, make_samples, run_model
from worker.passes.harness import INDEX_CONSTANTS, MATRIX_GRAPH, apply_rules, make_int64s

# PyTorch's export of x.squeeze(2), before a layer that requires rank 2.
RANK_DEPENDENT_BODY = """pooled = MaxPool<kernel_shape=[4], strides=[4]>(x)
    s = Shape(pooled) last = Add(one, one) n = Gather(s, last) is_unit = Equal(n, one)
    a = If(is_unit) <then_branch = t () => (float[] k) { k = Squeeze(pooled, two) },
                     else_branch = e () => (float[] l) { l = Identity(pooled) }>
    q = Gemm(a, w)"""
SIZE_DEPENDENT_BODY = "f = Flatten(x) q = MatMul(f, flat_weight)"
RARE_RATE = np.array(7 * 123457)
with_shape_dependent_bodies = pytest.mark.parametrize(
    "body", [RANK_DEPENDENT_BODY, SIZE_DEPENDENT_BODY], ids=["rank", "size"]
)


def make_rare_branch_model(body):
    """Return a model that runs `body` only for `RARE_RATE`, which no perturbed sample reaches."""
    return make_model(
        f"""g (float[1,4,length] x, int64 rate) => (float[1,2] y) {{
            quotient = Div(rate, seven) is_rare = Equal(quotient, rare_quotient)
            y = If(is_rare) <
                then_branch = rare () => (float[?,?] q) {{ {body} }},
                else_branch = common () => (float[?,?] p) {{
                    m = ReduceMean<axes=[2], keepdims=0>(x) p = MatMul(m, w) }}>
        }}""",
        w=(4, 2),
        flat_weight=(16, 2),
        one=np.array(1),
        two=np.array([2]),
        seven=np.array(7),
        rare_quotient=np.array(123457),
    )


def optimize_with_fixed_length(optimize, original, length):
    """Return the result, and a feed that selects the rare branch."""
    feeds = [{**feed, "rate": np.array(0)} for feed in make_samples(4, x=(1, 4, length))]
    result = optimize(original, feeds, shapes={"length": length})
    assert not any(branch.reached_by_probe for branch in result.report.unreached_branches[:1])
    np.testing.assert_allclose(
        run_model(result.model, feeds[0]), run_model(original, feeds[0]), atol=1e-5
    )
    return result, feeds[0] | {"rate": RARE_RATE}


def test_constant_if_inlines_branch_selected_by_static_dimension():
    graph = """{ s = Shape(x) n = Gather(s, i1) is_eight = Equal(n, eight)
        y = If(is_eight) <then_branch = a () => (float[N,8] p) { p = Tanh(x) },
                          else_branch = b () => (float[N,8] q) { q = Relu(x) }> }"""
    result = apply_rules(MATRIX_GRAPH + graph, eight=make_int64s(8), **INDEX_CONSTANTS)
    assert result.has_op_types("Tanh")


def test_doomed_branch_removes_branch_with_downstream_rank_error():
    graph = """g (float[N,4,T] x) => (float[N,2] y) {
        s = Shape(x) n = Gather(s, i2) is_unit = Equal(n, i1)
        a = If(is_unit) <then_branch = a () => (float[] p) { p = Squeeze(x, i2) },
                         else_branch = b () => (float[] q) { q = Identity(x) }>
        y = Gemm(a, w) }"""
    feeds = [{"x": np.arange(8, dtype=np.float32).reshape(2, 4, 1)}]
    assert apply_rules(graph, feeds=feeds, w=(4, 2), **INDEX_CONSTANTS).has_op_types("Squeeze Gemm")


@with_shape_dependent_bodies
def test_doomed_branch_removes_uncovered_branch_invalid_for_fixed_shape(optimize, body):
    original = make_rare_branch_model(body)
    result, rare_feed = optimize_with_fixed_length(optimize, original, 8)
    assert "If" not in result.operators
    assert "doomed_branch" in {change.rule for change in result.report.changes}
    # Selecting the removed branch is still an error.
    for model in (original, result.model):
        with pytest.raises(SessionError):
            run_model(model, rare_feed, optimize=True)


@with_shape_dependent_bodies
def test_doomed_branch_keeps_uncovered_branch_valid_for_fixed_shape(optimize, body):
    original = make_rare_branch_model(body)
    result, rare_feed = optimize_with_fixed_length(optimize, original, 4)
    assert result.operators["If"] == 1
    np.testing.assert_allclose(
        run_model(result.model, rare_feed), run_model(original, rare_feed), atol=1e-5
    )
