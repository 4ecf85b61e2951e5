"""Selection of the least invasive legalization for tensors that leave the range of FP16.

Most apply only if the outputs degrade. The sentinel value of an attention mask, for example, has
the same effect when it saturates.
"""

import logging
import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import onnx_ir as ir

from onnxsmith.numerics.implicit_fp16 import emulate_tensor_rounding, find_fp16_nodes
from onnxsmith.passes.driver import GreedyRewriteDriver, TrackedModel
from onnxsmith.passes.legalization.cpu_fallback import FORCE_CPU, force_cpu_fallback
from onnxsmith.passes.legalization.norm_rescaling import rescale_norm_input
from onnxsmith.passes.legalization.observed_ranges import (
    get_abs_max,
    is_in_fp16_range,
    record_abs_max,
)
from onnxsmith.passes.legalization.rescaling import (
    RANGE_VIOLATION,
    fuse_log_sum_exp,
    rescale_tensors,
)
from onnxsmith.passes.rule import Rule
from onnxsmith.runtimes.base import Feed
from onnxsmith.targets import Target

logger = logging.getLogger(__name__)

# An error of up to this multiple of the error of FP16 rounding alone is attributed to noise.
_ROUNDING_ERROR_TOLERANCE = 1.25


class RangeEvaluation(NamedTuple):
    """The samples on which tensor ranges are observed, and their error budget."""

    iter_feeds: Callable[[], Iterable[Feed]]
    # Returns a model's highest budget utilization of any output on those feeds.
    measure_budget_utilization: Callable[[ir.Model], float]


def legalize_ranges(
    tracked_model: TrackedModel,
    driver: GreedyRewriteDriver,
    enabled_rules: Sequence[Rule],
    evaluation: RangeEvaluation,
) -> TrackedModel:
    """Return a legalized copy, or `tracked_model`. Sets `ABS_MAX` on the latter's values."""
    target = driver.target
    if not find_fp16_nodes(tracked_model.model, target):
        return tracked_model

    def apply_rule(rule: Rule, input_model: TrackedModel) -> TrackedModel:
        output_model = input_model.copy()
        reason_key = FORCE_CPU if rule is force_cpu_fallback else RANGE_VIOLATION
        for node, reason in _find_out_of_range_nodes(output_model.model, target).items():
            reason_key.set(node, reason)
        driver.apply_rules(output_model, [rule] if rule in enabled_rules else [])
        if len(output_model.change_log.changes) == len(input_model.change_log.changes):
            return input_model
        record_abs_max(output_model.model, evaluation.iter_feeds())
        return output_model

    record_abs_max(tracked_model.model, evaluation.iter_feeds())
    base_model = apply_rule(rescale_norm_input, tracked_model)
    max_utilization = _find_exceeded_limit(base_model.model, target, evaluation)
    if max_utilization is None:
        return base_model

    # Scaling down underflows the small elements of a tensor, so each candidate is evaluated.
    base_model = apply_rule(fuse_log_sum_exp, base_model)
    rescaled_model = apply_rule(rescale_tensors, base_model)
    if _measure_emulated_utilization(rescaled_model.model, target, evaluation) <= max_utilization:
        logger.info("Resolved FP16 range violations by rescaling")
        return rescaled_model
    remaining_count = len(_find_out_of_range_nodes(rescaled_model.model, target))
    if remaining_count < len(_find_out_of_range_nodes(base_model.model, target)):
        mixed_model = apply_rule(force_cpu_fallback, rescaled_model)
        if _measure_emulated_utilization(mixed_model.model, target, evaluation) <= max_utilization:
            logger.info("Resolved FP16 range violations by rescaling and CPU fallback")
            return mixed_model
    logger.info("Rescaling exceeds the error budget; using CPU fallback for FP16 range violations")
    return apply_rule(force_cpu_fallback, base_model)


def find_range_violation(
    model: ir.Model, target: Target, evaluation: RangeEvaluation
) -> str | None:
    """Describe a tensor that leaves the range of FP16, if that degrades the outputs."""
    if not find_fp16_nodes(model, target):
        return None
    record_abs_max(model, evaluation.iter_feeds())
    if _find_exceeded_limit(model, target, evaluation) is None:
        return None
    return next(iter(_find_out_of_range_nodes(model, target).values()))


def _find_exceeded_limit(
    model: ir.Model, target: Target, evaluation: RangeEvaluation
) -> float | None:
    """Return the budget utilization that FP16 rounding alone justifies, if `model` exceeds it."""
    if not _find_out_of_range_nodes(model, target):
        return None
    utilization = _measure_emulated_utilization(model, target, evaluation)
    if utilization <= 1:
        return None
    rounding_utilization = _measure_emulated_utilization(
        model, target, evaluation, in_range_only=True
    )
    max_utilization = 1.0
    if math.isfinite(rounding_utilization):
        max_utilization = max(max_utilization, _ROUNDING_ERROR_TOLERANCE * rounding_utilization)
    return None if utilization <= max_utilization else max_utilization


def _measure_emulated_utilization(
    model: ir.Model, target: Target, evaluation: RangeEvaluation, *, in_range_only: bool = False
) -> float:
    """Evaluate `model` with the tensors that `target` computes in FP16 rounded and saturated."""
    rounded_names = [
        value.name
        for values in find_fp16_nodes(model, target).values()
        for value in values
        if not in_range_only or is_in_fp16_range(get_abs_max(value))
    ]
    return evaluation.measure_budget_utilization(emulate_tensor_rounding(model, rounded_names))


def _find_out_of_range_nodes(model: ir.Model, target: Target) -> dict[ir.Node, str]:
    """Return a reason for each FP16 node with an input or output outside the range of FP16."""
    reasons = {}
    for node, values in find_fp16_nodes(model, target).items():
        for value in values:
            abs_max = get_abs_max(value)
            if not is_in_fp16_range(abs_max):
                reasons[node] = (
                    f"'{value.name}' reaches {abs_max:.3g}, and the target computes in FP16"
                )
    return reasons
