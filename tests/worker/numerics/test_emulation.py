"""Emulation of FP16 accumulation error."""

import numpy as np
import onnx
import pytest

from onnxsmith.graph import shape_inference
from onnxsmith.model.loading import load_model
from onnxsmith.model.model_file import read_model_file
from onnxsmith.model.saving import to_proto
from onnxsmith.numerics.emulation import emulate_float_format
from worker.builders import make_model, run_model
from worker.precision.networks import make_normal_array

DISTRIBUTIONS = {
    "signed": lambda generator, shape: generator.standard_normal(shape),
    "positive": lambda generator, shape: generator.uniform(0, 1, shape),
    "sparse": lambda generator, shape: np.maximum(generator.standard_normal(shape), 0),
    "subnormal": lambda generator, shape: 1e-3 * generator.standard_normal(shape),
    "equal": lambda generator, shape: np.outer(
        *(generator.uniform(0.5, 1, size) if size == 32 else np.ones(size) for size in shape)
    ),
}


def multiply_in_fp16(x, weight):
    """Multiply matrices, rounding each product and each partial sum to FP16."""
    total = np.zeros((len(x), weight.shape[1]), np.float16)
    for column, row in zip(x.T, weight, strict=True):
        total += column[:, None] * row
    return total


def run_emulated_model(proto, feed, directory, *, accumulates_in_fp16=True):
    onnx.save(proto, directory / "fp16.onnx")
    model = load_model(read_model_file(directory / "fp16.onnx", directory))
    shape_inference.declare_input_dims(model)
    emulated_model = emulate_float_format(model, accumulates_in_fp16=accumulates_in_fp16)
    return run_model(to_proto(emulated_model), feed)[0]


def compute_error_db(actual, expected):
    return 10 * np.log10(np.mean((actual.astype(float) - expected) ** 2))


@pytest.mark.parametrize("term_count", [9, 100, 2000])
@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
def test_emulate_float_format_bounds_error_of_sequential_accumulation(
    tmp_path, distribution, term_count
):
    generator = np.random.default_rng(term_count)
    x, weight = (
        DISTRIBUTIONS[distribution](generator, shape).astype(np.float16)
        for shape in ((32, term_count), (term_count, 32))
    )
    proto = make_model(
        f"""g (float16[32,{term_count}] x, float16[{term_count},32] w) => (float16[32,32] y) {{
            y = MatMul(x, w)
        }}"""
    )
    expected = x.astype(float) @ weight.astype(float)
    emulated_db = compute_error_db(
        run_emulated_model(proto, {"x": x, "w": weight}, tmp_path), expected
    )
    actual_db = compute_error_db(multiply_in_fp16(x, weight), expected)
    assert 0 < emulated_db - actual_db < (5 if distribution == "signed" else 25)


@pytest.mark.parametrize(
    ("body", "shape"),
    [
        ("Conv(x, w)", (4, 4, 8, 8)),
        ("ConvTranspose(x, w)", (4, 4, 8, 8)),
        ('com.microsoft.FusedConv<activation="Relu">(x, w)', (4, 4, 8, 8)),
        ("Gemm<alpha=-2.0, transB=1>(x, x)", (16, 256)),
        ("AveragePool<kernel_shape=[8,8]>(x)", (4, 16, 8, 8)),
        ("GlobalAveragePool(x)", (4, 16, 8, 8)),
        ("ReduceMean<axes=[1]>(x)", (64, 64)),
        ("ReduceSum(x, axes)", (64, 64)),
    ],
)
def test_emulate_float_format_adds_accumulation_error_to_each_sum_operator(tmp_path, body, shape):
    proto = make_model(
        f"g (float16{list(shape)} x) => (float16[{','.join('?' * len(shape))}] y) {{ y = {body} }}",
        w=make_normal_array(4, 4, 3, 3, seed=3).astype(np.float16),
        axes=np.array([1]),
    )
    feed = {"x": make_normal_array(*shape).astype(np.float16)}
    rounded = run_emulated_model(proto, feed, tmp_path, accumulates_in_fp16=False).astype(float)
    relative_error = np.std(run_emulated_model(proto, feed, tmp_path) - rounded) / rounded.std()
    assert 5e-4 < relative_error < 5e-2
