import pytest

from worker.passes.harness import CHANNEL_SCALES, IMAGE_GRAPH, apply_rules


@pytest.mark.parametrize(
    ("attributes", "output_shape", "expected_ops"),
    [
        ("<axes=[2,3]>", "?,?,?,?", "GlobalAveragePool"),
        ("<axes=[-1,-2], keepdims=0>", "?,?", "GlobalAveragePool Flatten"),
        ("<axes=[1,2]>", "?,?,?,?", "ReduceMean"),
    ],
)
def test_global_pool_replaces_only_spatial_mean(attributes, output_shape, expected_ops):
    graph = f"g (float[N,4,H,W] x) => (float[{output_shape}] y) {{ y = ReduceMean{attributes}(x) }}"
    assert apply_rules(graph).has_op_types(expected_ops)


def test_pool_before_affine_moves_scale_after_pool():
    body = "{ a = Mul(x, s) y = GlobalAveragePool(a) }"
    nodes = apply_rules(IMAGE_GRAPH + body, s=CHANNEL_SCALES).model.graph.node
    assert [node.op_type for node in nodes] == ["GlobalAveragePool", "Mul"]


def test_pool_before_affine_keeps_shift_with_count_include_pad():
    body = """{ a = Add(x, s)
        y = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1], count_include_pad=1>(a) }"""
    assert not apply_rules(IMAGE_GRAPH + body, s=CHANNEL_SCALES).applied_rules
