"""Weight ranges that prevent saturation on x86 without VNNI, which Valgrind emulates."""

import os
import platform
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import TensorProto

from worker.builders import make_model, make_samples, run_model
from worker.precision.networks import (
    IMAGE_SHAPES,
    TOKEN_SHAPES,
    get_constant_arrays,
    make_conv_model,
    make_mlp_model,
    make_normal_array,
)

INFERENCE_SCRIPT = """
import sys, numpy, onnxruntime
feed = dict(numpy.load("feed.npz"))
for name in sys.argv[1:]:
    session = onnxruntime.InferenceSession(name + ".onnx")
    numpy.savez(name, *session.run(None, feed))
"""


def maximize_weights(proto):
    modified = onnx.ModelProto.FromString(proto.SerializeToString())
    for tensor in modified.graph.initializer:
        if tensor.data_type == onnx.TensorProto.INT8 and len(tensor.dims) > 1:
            quantized = 127 * np.sign(onnx.numpy_helper.to_array(tensor))
            tensor.CopyFrom(onnx.numpy_helper.from_array(quantized, tensor.name))
    return modified


def test_reduced_range_limits_weights_to_64(optimize):
    result = optimize(make_conv_model(), make_samples(32, **IMAGE_SHAPES), precision="int8")
    weights = get_constant_arrays(result.model, TensorProto.INT8)
    assert max(np.abs(array).max() for array in weights) == 64


def test_pairwise_range_limits_sums_of_adjacent_weights(optimize):
    result = optimize(
        make_mlp_model(), make_samples(32, **TOKEN_SHAPES), precision="int8", target="cpu"
    )
    for quantized in get_constant_arrays(result.model, TensorProto.INT8)[:2]:
        weights = quantized.astype(int)
        assert np.abs(weights).max() > 64
        assert np.abs(weights[::2] + weights[1::2]).max() <= 128


@pytest.mark.skipif(platform.machine() != "x86_64", reason="only x86 saturates")
@pytest.mark.skipif(not (shutil.which("valgrind") or os.environ.get("CI")), reason="no Valgrind")
def test_pairwise_range_prevents_saturation_without_vnni(optimize, tmp_path):
    layers = {
        "Conv(x, {})": [(16, 12, 3, 3), (16, 12, 1, 1), (5, 12, 3, 3)],
        "Conv<group=2>(x, {})": [(16, 6, 3, 3)],
        "Conv<group=4>(x, {})": [(16, 3, 3, 3)],
        "Conv<group=12>(x, {})": [(12, 1, 3, 3)],
        "Conv(image, {})": [(16, 3, 3, 3)],
        "MatMul(x, {})": [(10, 40)],
        "Gemm<transB=1>(rows, {})": [(40, 66)],
    }
    calls = [(call, shape) for call, shapes in layers.items() for shape in shapes]
    nodes = []
    outputs = []
    weights = {}
    for index, (call, shape) in enumerate(calls):
        nodes.append(f"y{index} = {call.format(f'w{index}')}")
        dims = "?,?" if "rows" in call else "?,?,?,?"
        outputs.append(f"float[{dims}] y{index}")
        weights[f"w{index}"] = make_normal_array(*shape, seed=index)
    inputs = "float[1,12,10,10] x, float[1,3,10,10] image, float[4,66] rows"
    original = make_model(
        f"g ({inputs}) => ({', '.join(outputs)}) {{ {' '.join(nodes)} }}", **weights
    )
    shapes = {"x": (1, 12, 10, 10), "image": (1, 3, 10, 10), "rows": (4, 66)}
    # Saturation needs inputs at the top of their range.
    samples = [
        {name: np.sign(array + 1) for name, array in feed.items()}
        for feed in make_samples(32, **shapes)
    ]
    result = optimize(original, samples, precision="int8", target="cpu")
    assert result.report.int8_share == 1
    onnx.save(result.model, tmp_path / "optimized.onnx")
    saturating = maximize_weights(result.model)
    onnx.save(saturating, tmp_path / "saturating.onnx")
    np.savez(tmp_path / "feed.npz", **samples[0])
    command = [
        "valgrind",
        "-q",
        "--tool=none",
        sys.executable,
        "-c",
        INFERENCE_SCRIPT,
        "optimized",
        "saturating",
    ]
    subprocess.run(command, cwd=tmp_path, check=True)

    def compute_max_relative_error(name, proto):
        pairs = zip(
            np.load(tmp_path / f"{name}.npz").values(), run_model(proto, samples[0]), strict=True
        )
        return max(np.abs(actual - expected).max() / np.ptp(expected) for actual, expected in pairs)

    assert compute_max_relative_error("optimized", result.model) < 1.5 / 255
    assert compute_max_relative_error("saturating", saturating) > 10 / 255
