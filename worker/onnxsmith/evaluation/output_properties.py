"""Infers what each output means from the graph and the reference outputs."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from onnxsmith.data.prediction import Output
from onnxsmith.data.sample import Sample
from onnxsmith.evaluation.reference import ReferenceOutputs
from onnxsmith.evaluation.signatures import Cause
from onnxsmith.graph import graph_utils
from onnxsmith.graph.op_types import LAYOUT_OPS
from onnxsmith.metrics.base import OutputConstraints
from onnxsmith.metrics.output_slices import OutputRangeCollector
from onnxsmith.metrics.top_k import squeeze_class_scores
from onnxsmith.schemas.spec import Limits

# The relative error that reordering a model's arithmetic may cause: a few ulps of its float type.
_FLOAT32_ROUNDING_ERROR = 16 * 2.0**-23
_ROUNDING_ERRORS = {ir.DataType.FLOAT16: 4 * 2.0**-10, ir.DataType.BFLOAT16: 4 * 2.0**-7}
_PASS_THROUGH_OPS = LAYOUT_OPS | {"Cast", "Identity"}
_CLASS_SCORES_NAME = re.compile("logit|prob|score", re.IGNORECASE)
_PROBABILITY_SUM_TOLERANCE = 1e-2


@dataclass
class _OutputStatistics:
    ranges: OutputRangeCollector = field(default_factory=OutputRangeCollector)
    # The sizes of the last axis, or 0 where the output is not a float.
    class_counts: set[int] = field(default_factory=set)
    is_distribution: bool = True
    is_at_most_2d: bool = True
    # Whether every sample has one label for each of the output's predictions.
    fits_labels: bool = True

    def add_sample(self, sample: Sample, output: Output) -> None:
        scores = squeeze_class_scores(output.values)
        class_count = scores.shape[-1] if output.is_float else 0
        self.class_counts.add(class_count)
        prediction_count = scores.size // (class_count or 1)
        self.fits_labels &= sample.label is not None and sample.label.size == prediction_count
        if output.is_float:
            self.ranges.add_values(output.values)
            self.is_at_most_2d &= scores.ndim <= 2
            self.is_distribution = self.is_distribution and _is_distribution(scores)


def infer_output_properties(
    model: ir.Model, samples: Sequence[Sample], reference: ReferenceOutputs
) -> list[OutputConstraints]:
    """Return each output's constraints, without any limits yet."""
    all_statistics = [_OutputStatistics() for _ in model.graph.outputs]
    for sample, prediction in zip(samples, reference.iter_outputs(samples), strict=True):
        for statistics, output in zip(all_statistics, prediction, strict=True):
            statistics.add_sample(sample, output)
    random_indices = reference.find_nondeterministic_outputs(samples[0])
    properties = []
    for index, value in enumerate(model.graph.outputs):
        statistics = all_statistics[index]
        name = value.name or ""
        has_classes = len(statistics.class_counts) == 1 and min(statistics.class_counts) > 1
        is_class_scores = has_classes and bool(
            statistics.is_at_most_2d
            or statistics.is_distribution
            or _CLASS_SCORES_NAME.search(name)
        )
        is_probability = (is_class_scores and statistics.is_distribution) or _is_normalized(value)
        is_class_index = value.dtype is not None and value.dtype.is_integer()
        properties.append(
            OutputConstraints(
                name,
                Limits(),
                is_class_scores=is_class_scores,
                is_labeled=statistics.fits_labels and (is_class_scores or is_class_index),
                is_probability=is_probability,
                # Probabilities share one scale, on which small ones rightly have little weight.
                slices=() if is_probability else tuple(statistics.ranges.iter_slices()),
                skip_reason=f"It {Cause.RANDOM.description}." if index in random_indices else None,
            )
        )
    return properties


def infer_rounding_error(model: ir.Model) -> float:
    """Return the relative rounding error of the coarsest float type that `model` computes in."""
    dtypes = {value.dtype for value in model.graph.outputs}
    for node in graph_utils.iter_nodes(model.graph):
        if node.op_type not in _PASS_THROUGH_OPS and node.op_type != "Gather":
            dtypes.update(value.dtype for value in node.outputs)
    errors = [error for dtype, error in _ROUNDING_ERRORS.items() if dtype in dtypes]
    return max(errors, default=_FLOAT32_ROUNDING_ERROR)


def _is_distribution(scores: np.ndarray) -> bool:
    if not (scores >= 0).all():
        return False
    return np.allclose(scores.sum(-1, float), 1, atol=_PROBABILITY_SUM_TOLERANCE)


def _is_normalized(value: ir.Value | None) -> bool:
    """Whether `value` comes from a Sigmoid or Softmax, in every branch."""
    while node := graph_utils.get_producer(value, *_PASS_THROUGH_OPS):
        value = node.inputs[0]
    if node := graph_utils.get_producer(value, "If"):
        assert value is not None
        index = value.index() or 0
        branches = graph_utils.get_subgraphs(node)
        return all(_is_normalized(branch.outputs[index]) for _, branch in branches)
    return graph_utils.get_producer(value, "Sigmoid", "Softmax") is not None
