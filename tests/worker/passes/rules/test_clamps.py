import numpy as np
import onnx
import pytest

from worker.builders import make_model
from worker.passes.harness import apply_rules, rewrite_formula


@pytest.mark.parametrize(
    ("body", "expected_op"),
    [
        ("a = Max(x, zero) y = Min(six, a)", "Clip"),
        ("y = Max(x, zero)", "Relu"),
        ("a = Sigmoid(x) y = Relu(a)", "Sigmoid"),
    ],
)
def test_merge_clamps_leaves_one_node(body, expected_op):
    assert rewrite_formula(body).has_op_types(expected_op)


@pytest.mark.parametrize("opset", [10, 17])
@pytest.mark.parametrize(
    "bounds",
    [{"min": -1.0}, {"max": 2.0}, {"min": 1.0, "max": 2.0}, {"min": -3.0, "max": -1.0}],
    ids=str,
)
def test_merge_clamps_merges_relu_with_any_clip(opset, bounds):
    if opset < 11:
        attributes = ", ".join(f"{name}={bound}" for name, bound in bounds.items())
        clip = f"Clip<{attributes}>(a)"
    else:
        inputs = ", ".join(name if name in bounds else '""' for name in ("min", "max"))
        clip = f"Clip(a, {inputs})"
    assert rewrite_formula(f"a = Relu(x) y = {clip}", opset=opset, **bounds).op_counts.total() == 1


@pytest.mark.parametrize("field", ["raw_data", "int32_data"])
def test_merge_clamps_reads_float16_bounds_from_either_field(field):
    model = make_model(
        "g (float16[N,8] x) => (float16[N,8] y) { a = Relu(x) y = Clip(a, low, high) }"
    )
    for name, bound in (("low", 0.5), ("high", 2.25)):
        array = np.array([bound], np.float16)
        data = array.tobytes() if field == "raw_data" else array.view(np.uint16).tolist()
        model.graph.initializer.add(name=name, data_type=onnx.TensorProto.FLOAT16, **{field: data})
    result = apply_rules(model)
    assert result.has_op_types("Clip")
    initializers = map(onnx.numpy_helper.to_array, result.model.graph.initializer)
    assert sorted(map(float, initializers)) == [0.5, 2.25]
