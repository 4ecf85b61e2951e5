"""The fraction of a model's multiply-accumulates that the CPU provider computes in integers."""

import math
from collections.abc import Sequence
from pathlib import Path

import onnx_ir as ir

from onnxsmith.data.sample import Sample
from onnxsmith.evaluation.benchmark import select_median_samples, sort_samples_by_size
from onnxsmith.graph.op_types import is_integer_kernel, is_quantized
from onnxsmith.model.package import MAIN_COMPONENT
from onnxsmith.model.saving import open_session
from onnxsmith.runtimes.base import KernelProfile, SessionError
from onnxsmith.tasks.base import Task


def measure_integer_fraction(
    model: ir.Model, task: Task, samples: Sequence[Sample], scratch_directory: Path
) -> float | None:
    """Profile the kernels after the runtime's own optimizations. None for a float model."""
    if not is_quantized(model):
        return None
    (sample,) = select_median_samples(sort_samples_by_size(samples), 1)
    try:
        session = open_session(
            model,
            profile_prefix=scratch_directory / "kernels",
            # The shapes of prepacked weights would be missing from the profile.
            config={"session.disable_prepacking": "1"},
        )
        task.predict_sample({MAIN_COMPONENT: session}, sample)
    except SessionError:
        return None
    kernels = session.end_profiling()
    total_count = sum(map(_count_macs, kernels))
    integer_count = sum(_count_macs(item) for item in kernels if is_integer_kernel(item.op_type))
    return integer_count / total_count if total_count else None


def _count_macs(kernel: KernelProfile) -> int:
    input_shapes, output_shapes = kernel.input_shapes, kernel.output_shapes
    if not (input_shapes and output_shapes and input_shapes[0]):
        return 0
    if "Conv" in kernel.op_type:
        weight_shape = next((shape for shape in input_shapes[1:] if len(shape) > 2), [0])
        # Each element of a ConvTranspose's input, and of a Conv's output, uses one filter.
        shape = input_shapes[0] if "Transpose" in kernel.op_type else output_shapes[0]
        return math.prod(shape) * math.prod(weight_shape[1:])
    if "MatMul" in kernel.op_type or "Gemm" in kernel.op_type:
        return math.prod(output_shapes[0]) * input_shapes[0][-1]
    return 0
