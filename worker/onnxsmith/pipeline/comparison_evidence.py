"""The evidence for a comparison, in which the second model may differ anywhere."""

from collections.abc import Sequence
from typing import NamedTuple

import onnx_ir as ir

from onnxsmith.data.sample import Sample
from onnxsmith.diff.selections import pair_boundary
from onnxsmith.evaluation.evidence import UninformativeOutput, compute_signatures
from onnxsmith.evaluation.signatures import Cause, find_cause
from onnxsmith.pipeline.context import PipelineContext


class ExtendedModel(NamedTuple):
    # The second model, with the upstream tensors as further outputs if it has all of them.
    model: ir.Model
    # The outputs on which agreement of the two models would prove nothing.
    unverifiable_outputs: list[UninformativeOutput]


def extend_second_model(
    context: PipelineContext, second_model: ir.Model, perturbed_samples: Sequence[Sample]
) -> ExtendedModel:
    """Pair the first model's upstream tensors with those of `second_model`.

    Upstream tensors count only if both models have the same nodes from there on. They never count
    for a lower precision, whose ranges may clip whatever would have been selected.
    """
    evidence = context.evidence
    if not evidence.uninformative:
        return ExtendedModel(second_model, [])
    is_lossless = context.spec.precision == "fp32"
    first_outputs = list(context.model.graph.outputs)
    extended_model = second_model.clone()
    graph = extended_model.graph
    # The second model's value for each tensor name of the first.
    counterparts = {value.name or "": value for value in graph.outputs}
    paired_outputs = set()
    for output in evidence.uninformative:
        boundary = output.boundary if is_lossless else ()
        pairs = pair_boundary(first_outputs[output.index], graph.outputs[output.index], boundary)
        if pairs is not None and _add_counterparts(counterparts, pairs):
            paired_outputs.add(output)

    upstream_values = [counterparts.get(name) for name in evidence.upstream_names]
    if upstream_values and all(value and value.graph is graph for value in upstream_values):
        first_values = first_outputs[evidence.output_count :]
        for first_value, value in zip(first_values, filter(None, upstream_values), strict=True):
            value.type = value.type or first_value.type
            graph.outputs.append(value)
    else:
        extended_model = second_model
        if is_lossless:
            upstream_names = set(evidence.upstream_names)
            paired_outputs = {
                output for output in paired_outputs if upstream_names.isdisjoint(output.boundary)
            }

    samples = [*context.splits.test, *perturbed_samples]
    signatures = compute_signatures(context.evaluator.reference, samples)
    unverifiable_outputs = [
        output
        for output in evidence.uninformative
        if output not in paired_outputs and not output.is_covered
        if output.cause is Cause.RANDOM
        or find_cause(signatures[output.index])
        or (output.loses_information and not is_lossless)
    ]
    return ExtendedModel(extended_model, unverifiable_outputs)


def _add_counterparts(
    counterparts: dict[str, ir.Value], pairs: Sequence[tuple[str, ir.Value]]
) -> bool:
    """Add `pairs` to `counterparts`, and return False at the first that contradicts them."""
    return all(counterparts.setdefault(name, value) is value for name, value in pairs)
