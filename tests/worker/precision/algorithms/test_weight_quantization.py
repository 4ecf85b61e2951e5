"""Quantization of the weights and bias of one layer."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx import TensorProto

from onnxsmith.graph import shape_inference
from onnxsmith.graph.linear import match_linear
from onnxsmith.model.loading import get_weight_store, load_model
from onnxsmith.model.model_file import read_model_file
from onnxsmith.precision.algorithms.activation_transform import ActivationTransform
from onnxsmith.precision.algorithms.quantization_parameters import QuantizationParameters
from onnxsmith.precision.algorithms.weight_quantization import quantize_layer
from onnxsmith.targets.base import WeightRange
from worker.builders import compute_sqnr_db, make_model, make_samples
from worker.precision.algorithms.activations import (
    OUTPUT_COUNT,
    add_massive_activations,
    create_rows,
)
from worker.precision.networks import get_constant_arrays, make_normal_array


@pytest.mark.parametrize("offset", [0, 2])
@pytest.mark.parametrize(
    "input_quantization",
    [
        pytest.param(None, id="weights only"),
        pytest.param(ActivationTransform(), id="dynamic"),
        pytest.param(QuantizationParameters.from_range(-4, 4, ir.DataType.UINT8), id="static"),
    ],
)
def test_quantize_layer_keeps_bias_when_rows_have_massive_activations(
    tmp_path, input_quantization, offset
):
    bias = make_normal_array(OUTPUT_COUNT)
    text = "g (float[T,64] x) => (float[T,48] y) { y = Gemm(x, w, b) }"
    onnx.save(make_model(text, w=make_normal_array(64, 48) / 8, b=bias), tmp_path / "model.onnx")
    model = load_model(read_model_file(tmp_path / "model.onnx", tmp_path))
    shape_inference.infer_model(model)
    rows = add_massive_activations(create_rows(0, offset=offset / 4), 30000).swapaxes(0, 1)
    result = quantize_layer(
        match_linear(model.graph[0]),
        rows,
        WeightRange.FULL,
        get_weight_store(model),
        input_quantization,
    )
    np.testing.assert_allclose(result.bias, bias, atol=0.02 * offset, rtol=0)


@pytest.mark.parametrize("channel_count", [178, 200])
def test_quantize_layer_keeps_pairwise_limit_when_columns_are_partitioned(optimize, channel_count):
    text = f"g (float[N,{channel_count},6,6] x) => (float[N,8,4,4] y) {{ y = Conv(x, w) }}"
    original = make_model(text, w=(8, channel_count, 3, 3))
    samples = make_samples(32, seed=1, x=(1, channel_count, 6, 6))
    test_samples = make_samples(32, seed=9, x=(1, channel_count, 6, 6))
    result = optimize(original, samples, precision="int8", target="cpu")
    quantized = get_constant_arrays(result.model, TensorProto.INT8)[0].astype(int)
    assert np.abs(quantized[:, ::2] + quantized[:, 1::2]).max() <= 128
    assert compute_sqnr_db(original, result.model, test_samples) > 32
