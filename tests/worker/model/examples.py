"""Models and inputs shared by the tests of the `model` package."""

import numpy as np
import onnx

from worker import builders

SIGNATURE = "g (float[N,3] x) => (float[N,3] y)"
FEED = {"x": np.array([[1, -2, 3], [-4, 5, 6]], np.float32)}
MATMUL_GRAPH = "g (float[N,3] x) => (float[N,M] y) { y = MatMul(x, w) }"
HIDDEN_SIZE = 1024


def make_matmul_model():
    return builders.make_model(MATMUL_GRAPH, w=(3, HIDDEN_SIZE))


def save_with_external_data(directory):
    """Save net.onnx and net.onnx.data in `directory`, and return the model's output for `FEED`."""
    text = SIGNATURE + "{ a = MatMul(x, up)  b = Relu(a)  c = MatMul(b, down)  y = Add(c, bias) }"
    model = builders.make_model(text, up=(3, HIDDEN_SIZE), down=(HIDDEN_SIZE, 3), bias=(3,))
    [output] = builders.run_model(model, FEED)
    onnx.save(
        model,
        directory / "net.onnx",
        save_as_external_data=True,
        location="net.onnx.data",
        size_threshold=0,
    )
    return output
