"""Models and assertions that the target tests and the legalization tests share."""

import numpy as np
import onnx
from hypothesis import settings

from onnxsmith.graph import shape_inference
from onnxsmith.model.loading import load_model
from onnxsmith.model.model_file import read_model_file
from worker.builders import make_model, make_samples, run_model

IMAGE_SAMPLES = make_samples(x=(1, 4, 8, 8))
IMAGE_FEED = IMAGE_SAMPLES[0]
# A relative error above this indicates a runtime bug rather than rounding.
MIN_INCORRECT_ERROR = 0.1
# The operators that `keep_on_cpu` adds around a node.
LOOP_WRAPPER_OP_TYPES = {"Identity", "Loop", "Reshape"}
PROPERTY_TEST_SETTINGS = settings(max_examples=80, derandomize=True, deadline=None)


def make_image_model(body, outputs="y", opset=17, **weights):
    """Return a model with an image input `x`, a Conv weight `w` and rank-4 `outputs`."""
    output_infos = ", ".join(f"float[?,?,?,?] {name}" for name in outputs.split())
    weights = {"w": (4, 4, 3, 3)} | weights
    ir_version = 10 if opset > 19 else 8
    text = f"g (float[1,4,8,8] x) => ({output_infos}) {{ {body} }}"
    return make_model(text, opset, ir_version, **weights)


def make_if_model(then_body, else_body, **weights):
    """Return an image model with an If on the maximum of `x`. The bodies compute `p` and `q`."""
    body = f"""m = ReduceMax<keepdims=0>(x) condition = Greater(m, three)
        y = If(condition)<then_branch = a () => (float[?,?,?,?] p) {{ {then_body} }},
                          else_branch = b () => (float[?,?,?,?] q) {{ {else_body} }}>"""
    return make_image_model(body, three=3.0, **weights)


def convert_to_ir(model, directory):
    """Save `model` in `directory`, and load it as the engine does."""
    path = directory / "model.onnx"
    onnx.save(model, path)
    ir_model = load_model(read_model_file(path, directory))
    shape_inference.declare_input_dims(ir_model)
    return ir_model


def compute_relative_errors(original, actual_outputs, feed=IMAGE_FEED):
    """Return each output's maximum absolute error, divided by its maximum magnitude."""
    return [
        np.abs(expected.astype(float) - actual).max() / np.abs(expected).max()
        for expected, actual in zip(run_model(original, feed), actual_outputs, strict=True)
    ]


def compute_cpu_error(original, legalized):
    """Return the largest relative error of `legalized` on the CPU."""
    return max(compute_relative_errors(original, run_model(legalized, IMAGE_FEED)))


def compute_runtime_errors(runtime, original, model):
    """Return the relative error of each output of `model` on `runtime`."""
    return compute_relative_errors(original, runtime.compute_outputs(model, IMAGE_FEED))


def is_incorrect_on_runtime(runtime, original):
    response = runtime.execute_model(original, IMAGE_FEED)
    if response.failure:
        return True
    return max(compute_relative_errors(original, response.outputs[0])) > MIN_INCORRECT_ERROR


def get_applied_rules(result):
    return {change.rule for change in result.report.changes}


def list_fallback_op_types(result):
    return sorted(fallback.op_type for fallback in result.report.placement.real_fallbacks)


def get_failed_gates(report):
    """Return the detail of each failed gate, by its name."""
    return {gate.name: gate.detail for gate in report.gates if not gate.passed}


def list_clip_bounds(model):
    constants = {
        tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer
    }
    clips = [node for node in model.graph.node if node.op_type == "Clip"]
    return [tuple(constants[name] for name in clip.input[1:]) for clip in clips]
