"""The maximum magnitude of each tensor on the samples, for the FP16 range legalizations."""

import math
from collections.abc import Iterable

import numpy as np
import onnx_ir as ir

from onnxsmith.graph import graph_utils, shape_inference
from onnxsmith.graph.constants import get_constant
from onnxsmith.graph.metadata import MetadataKey
from onnxsmith.model.instrumentation import InstrumentedModel
from onnxsmith.numerics.implicit_fp16 import MAX_ABS_MAX
from onnxsmith.numerics.range_analysis import MIN_ABS_MAX, build_abs_max_reducers, observe_abs_max
from onnxsmith.runtimes.base import Feed

# On a value: its largest magnitude on the samples.
ABS_MAX = MetadataKey[float]("abs_max")
# At this magnitude a tensor can grow 64 times, and its small elements keep their precision.
RESCALED_ABS_MAX = 1024.0


def record_abs_max(model: ir.Model, feeds: Iterable[Feed]) -> None:
    """Run `model` on `feeds`, and set `ABS_MAX` on each of its values."""
    abs_max_by_name = observe_abs_max(model, feeds)
    for value in graph_utils.iter_values(model.graph):
        ABS_MAX.set(value, abs_max_by_name.get(value.name or "", 0.0))


def count_overflows(model: ir.Model, feeds: Iterable[Feed]) -> list[int]:
    """Return, for each of `feeds`, the number of float32 tensors that exceed `MAX_ABS_MAX`."""
    model = model.clone()
    shape_inference.infer_model(model)
    instrumented_model = InstrumentedModel(model, build_abs_max_reducers)
    overflow_counts = []
    for feed in feeds:
        magnitudes = instrumented_model.collect_maxima([feed]).values()
        overflow_counts.append(sum(abs_max > MAX_ABS_MAX for abs_max in magnitudes))
    return overflow_counts


def get_abs_max(value: ir.Value) -> float:
    """Return the largest magnitude of `value`, or 0 if it was not observed."""
    if value.type == graph_utils.FLOAT and (array := get_constant(value)) is not None:
        return float(np.abs(array).max(initial=0))
    return float(ABS_MAX.get(value, 0.0))


def is_in_fp16_range(abs_max: float) -> bool:
    return abs_max == 0 or MIN_ABS_MAX <= abs_max <= MAX_ABS_MAX


def compute_range_scale(abs_max: float) -> float:
    """Return the power of two that brings a tensor with a finite `abs_max` into the FP16 range."""
    if is_in_fp16_range(abs_max):
        return 1.0
    return 2.0 ** round(math.log2(RESCALED_ABS_MAX / abs_max))
