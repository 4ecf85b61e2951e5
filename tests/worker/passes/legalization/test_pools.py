"""Legalization of pools."""

from hypothesis import assume, given
from hypothesis import strategies as st

from worker.targets.helpers import (
    PROPERTY_TEST_SETTINGS,
    compute_cpu_error,
    list_fallback_op_types,
    make_image_model,
)


@PROPERTY_TEST_SETTINGS
@given(
    pool=st.sampled_from(["MaxPool", "AveragePool", "AveragePool count_include_pad=1"]),
    kernel_size=st.integers(2, 4),
    stride=st.integers(1, 3),
    padding=st.sampled_from(
        [
            "ceil_mode=1",
            "ceil_mode=1, pads=[1,0,1,1]",
            "pads=[1,1,1,1]",
            "pads=[0,1,1,0]",
            'auto_pad="SAME_UPPER"',
            'auto_pad="SAME_LOWER"',
        ]
    ),
    target_name=st.sampled_from(["webgpu", "litert", "qnn"]),
    is_dynamic=st.booleans(),
)
def test_pool_legalization_preserves_outputs(
    legalize, pool, kernel_size, stride, padding, target_name, is_dynamic
):
    assume(kernel_size >= stride or "SAME" not in padding)
    op_type, *extra_attributes = pool.split()
    window = f"kernel_shape=[{kernel_size},{kernel_size}], strides=[{stride},{stride}]"
    attributes = ", ".join([window, padding, *extra_attributes])
    original = make_image_model(f"r = Relu(x) y = {op_type}<{attributes}>(r)")
    if is_dynamic:
        original.graph.input[0].type.tensor_type.shape.dim[2].dim_param = "height"
    assert compute_cpu_error(original, legalize(original, target_name)) < 1e-6


def test_global_pool_as_window_avoids_xnnpack_fallback_at_opset_9(optimize):
    original = make_image_model("c = Conv(x, w) y = GlobalAveragePool(c)", opset=9)
    assert not list_fallback_op_types(optimize(original, target="xnnpack"))
