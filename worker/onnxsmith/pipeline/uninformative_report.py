"""What a report says about outputs that had no informative value."""

from collections.abc import Iterator

from onnxsmith.common.errors import format_names
from onnxsmith.evaluation.evaluator import EvaluationResult
from onnxsmith.evaluation.evidence import OutputEvidence
from onnxsmith.schemas.report import Report
from onnxsmith.schemas.spec import Spec

_MAX_DESCRIBED_OUTPUTS = 3
_MAX_NAMED_TENSORS = 3


def is_vacuous(evidence: OutputEvidence, result: EvaluationResult) -> bool:
    """Whether `result` passed without comparing any informative value."""
    uninformative_indices = {output.index for output in evidence.uninformative}
    return result.passed and all(
        output.not_compared or index in uninformative_indices
        for index, output in enumerate(result.accuracies[0].outputs)
    )


def mark_outputs(evidence: OutputEvidence, report: Report) -> None:
    """Move the upstream tensors out of `outputs`, and mark constant outputs as not compared."""
    target_accuracy = report.target_check.accuracy if report.target_check else None
    for accuracy in filter(None, [report.accuracy, report.probe_accuracy, target_accuracy]):
        accuracy.upstream = accuracy.outputs[evidence.output_count :]
        accuracy.outputs = accuracy.outputs[: evidence.output_count]
    for accuracy in filter(None, [report.accuracy, target_accuracy]):
        for output in evidence.uninformative:
            entry = accuracy.outputs[output.index]
            if not entry.misses:
                entry.not_compared = f"It {output.predicate}."
        sqnrs_db = [
            entry.sqnr_db
            for entry in (*accuracy.outputs, *accuracy.upstream)
            if not entry.not_compared and entry.sqnr_db is not None
        ]
        accuracy.sqnr_db = min(sqnrs_db, default=None)


def describe_outputs(evidence: OutputEvidence, report: Report) -> Iterator[str]:
    accuracy = report.accuracy
    outputs = [item for item in evidence.uninformative if not accuracy.outputs[item.index].misses]
    compared_names = {entry.name for entry in (*accuracy.outputs, *accuracy.upstream)}
    for output in outputs[:_MAX_DESCRIBED_OUTPUTS]:
        text = f"{output.description}, which is no evidence."
        if names := [name for name in output.boundary if name in compared_names]:
            listed_names = format_names(names, _MAX_NAMED_TENSORS)
            text += f" The tensors upstream of it were compared instead: {listed_names}."
        elif report.kind == "comparison" and not output.is_covered:
            text += " It matches on perturbed samples, or both models compute it identically."
        yield text
    if remaining_names := [output.name for output in outputs[_MAX_DESCRIBED_OUTPUTS:]]:
        yield f"These outputs have no informative value either: {format_names(remaining_names)}."


def describe_restrictions(evidence: OutputEvidence, spec: Spec) -> Iterator[str]:
    """Describe what an optimization did not change for lack of evidence."""
    if evidence.untested_nodes:
        yield "Nodes whose outputs could not be compared got only exact rewrites."
    if spec.precision != "fp32" and evidence.float_nodes > evidence.untested_nodes:
        names = format_names(item.name for item in evidence.uninformative if not item.is_covered)
        yield (
            f"The nodes that feed {names} keep their precision. To have them converted, add "
            "samples for which these outputs differ."
        )
