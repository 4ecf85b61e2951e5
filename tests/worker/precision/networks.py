"""Small networks that the precision tests share."""

import numpy as np
import onnx

from onnxsmith.model import protos
from worker.builders import make_model

IMAGE_SHAPES = {"x": (1, 8, 12, 12)}
TOKEN_SHAPES = {"x": (1, 12, 64)}


def make_conv_model(activation="Relu(a)", opset=17, **weights):
    return make_model(
        f"""g (float[N,8,12,12] x) => (float[N,16,12,12] y) {{
            [first] a = Conv<pads=[1,1,1,1]>(x, w1, b1)
            r = {activation}
            [second] b = Conv<pads=[1,1,1,1]>(r, w2)
            s = Add(b, r)
            t = Relu(s)
            [third] y = Conv(t, w3)
        }}""",
        opset=opset,
        **{"w1": (16, 8, 3, 3), "b1": (16,), "w2": (16, 16, 3, 3), "w3": (16, 16, 1, 1)} | weights,
    )


def make_mlp_model(**weights):
    return make_model(
        """g (float[N,T,64] x) => (float[N,T,32] y) {
            [first] a = MatMul(x, w1)
            b = Add(a, b1)
            c = Tanh(b)
            [second] y = MatMul(c, w2)
        }""",
        **{"w1": (64, 96), "b1": (96,), "w2": (96, 32)} | weights,
    )


def make_normal_array(*shape, seed=2):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def get_constant_arrays(proto, dtype):
    """Return the constants of `dtype`, largest first."""
    arrays = (
        onnx.numpy_helper.to_array(tensor)
        for tensor in protos.iter_tensors(proto)
        if tensor.data_type == dtype
    )
    return sorted(arrays, key=lambda array: -array.size)


def get_precisions(result):
    return {layer.name: layer.precision for layer in result.report.layers}


def get_layer(result, name):
    return next(layer for layer in result.report.layers if layer.name == name)
