"""Small models, each with one pattern that some target fuses, does not support or miscomputes."""

import numpy as np
import onnx
import onnx.parser

_GENERATOR = np.random.default_rng(0)
_CONSTANTS = {
    "w": (_GENERATOR.standard_normal((4, 4, 3, 3)) / 2).astype(np.float32),
    "b": _GENERATOR.standard_normal(4).astype(np.float32),
    "matrix": _GENERATOR.standard_normal((4, 5)).astype(np.float32),
    "bias": _GENERATOR.standard_normal(5).astype(np.float32),
    "quantized": _GENERATOR.integers(0, 256, (4, 1, 1)).astype(np.uint8),
    "zero_point": np.uint8(128),
    "integer_scales": np.float32([1, 1, 2, 2]),
    "fractional_scales": np.float32([1, 1, 1.3, 1.25]),
    "zero": np.float32(0),
    "one": np.float32(1),
    "six": np.float32(6),
    "minus_one": np.float32(-1),
    "scale": np.float32(0.02),
}
# Each body computes `y` from `c`, the output of a Conv of the input `x`.
_BODIES = {
    "relu": "y = Relu(c)",
    "relu6": "y = Clip(c, zero, six)",
    "relu_n1_to_1": "y = Clip(c, minus_one, one)",
    "clip_0_to_1": "y = Clip(c, zero, one)",
    "clip_other_bounds": "y = Clip(c, minus_one, six)",
    "clip_without_min": "y = Clip(c, , one)",
    "max_as_clamp": "y = Max(c, minus_one)",
    "sigmoid": "y = Sigmoid(c)",
    "tanh": "y = Tanh(c)",
    "leaky_relu": "y = LeakyRelu(c)",
    "hard_sigmoid": "y = HardSigmoid(c)",
    "hard_swish": "y = HardSwish(c)",
    "erf": "y = Erf(c)",
    "relu_and_skip": "r = Relu(c) y = Add(r, c)",
    "max_pool_relu": "p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(c) y = Relu(p)",
    "ceil_pool": "y = AveragePool<kernel_shape=[3,3], strides=[2,2], ceil_mode=1>(c)",
    "padded_pool": "r = Relu(c) y = MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>(r)",
    "upsample": 'y = Resize<mode="linear">(c, , integer_scales)',
    "fractional_resize": 'y = Resize<mode="linear">(c, , fractional_scales)',
    "stride_over_window": "y = MaxPool<kernel_shape=[2,2], strides=[3,3]>(c)",
    "oversized_window": "y = MaxPool<kernel_shape=[9,11], strides=[2,2]>(c)",
    "extended_output": "y = ConvTranspose<strides=[2,2], output_shape=[18,22]>(c, w)",
    "uint8_weights": "d = DequantizeLinear(quantized, scale, zero_point) y = Mul(c, d)",
    "no_kernel_shape": "d = Conv<pads=[1,1,1,1]>(c, w) y = Relu(d)",
    "residual": 'y = com.microsoft.FusedConv<activation="Relu", pads=[1,1,1,1]>(x, w, b, c)',
    "classifier": (
        "p = GlobalAveragePool(c) f = Flatten(p) g = Gemm(f, matrix, bias) y = Softmax(g)"
    ),
}
_INPUT_SHAPE = "1,4,8,10"
# For the cases whose output shape differs from `_INPUT_SHAPE`.
_OUTPUT_SHAPES = {
    "max_pool_relu": "1,4,4,5",
    "ceil_pool": "1,4,4,5",
    "padded_pool": "1,4,4,5",
    "upsample": "1,4,16,20",
    "classifier": "1,5",
    "fractional_resize": "1,4,10,12",
    "stride_over_window": "1,4,3,3",
    "oversized_window": "1,4,1,1",
    "extended_output": "1,4,18,22",
}


def _build_model(name: str, body: str) -> onnx.ModelProto:
    opset_imports = '"": 17'
    if "com.microsoft" in body:
        opset_imports += ', "com.microsoft": 1'
    output_shape = _OUTPUT_SHAPES.get(name, _INPUT_SHAPE)
    model = onnx.parser.parse_model(
        f"""<ir_version: 8, opset_import: [{opset_imports}]>
        g (float[{_INPUT_SHAPE}] x) => (float[{output_shape}] y) {{
            c = Conv<pads=[1,1,1,1], kernel_shape=[3,3]>(x, w, b)
            {body}
        }}"""
    )
    input_names = {input_name for node in model.graph.node for input_name in node.input}
    for constant_name in sorted(input_names & _CONSTANTS.keys()):
        array = np.asarray(_CONSTANTS[constant_name])
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, constant_name))
    return model


CASES = {name: _build_model(name, body) for name, body in _BODIES.items()}
