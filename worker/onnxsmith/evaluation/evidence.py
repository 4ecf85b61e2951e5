"""Substitute evidence for an output that is empty, NaN or constant in every sample.

Equality on such an output says nothing about the nodes that feed it. The nearest informative
tensors upstream are therefore appended to the model's outputs for the duration of the job, so that
every stage preserves and checks them. The nodes after them get only exact rewrites.
"""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from onnxsmith.common.errors import ErrorCode, InputError
from onnxsmith.data.sample import Sample
from onnxsmith.data.splits import DatasetSplits
from onnxsmith.evaluation.dependence import InputDependence
from onnxsmith.evaluation.reference import ReferenceOutputs
from onnxsmith.evaluation.signatures import (
    Cause,
    Signature,
    compute_signature,
    find_cause,
    find_informative_indices,
)
from onnxsmith.evaluation.upstream import UpstreamSearch
from onnxsmith.graph import graph_utils
from onnxsmith.graph.op_types import RESHAPE_OPS

logger = logging.getLogger(__name__)

_CLASSIFIER_OPS = frozenset(
    "ArgMax ArgMin TopK LinearClassifier SVMClassifier TreeEnsembleClassifier".split()
)
_CLASS_LOOKUP_OPS = frozenset({"ArrayFeatureExtractor", "Gather"})
_CLASS_PASS_THROUGH_OPS = _CLASS_LOOKUP_OPS | RESHAPE_OPS | {"Cast", "Identity"}
_HINTS: dict[Cause, str] = {
    Cause.EMPTY: "Add samples for which it has elements, such as inputs with a detection.",
    Cause.NON_FINITE: "Check the samples for NaN and for values outside the model's input range.",
    Cause.CONSTANT: "Add samples for which it differs, such as inputs with a detection.",
    Cause.RANDOM: "Give its random operators a seed, or take their values as an input.",
}


@dataclass(frozen=True)
class UninformativeOutput:
    index: int
    name: str
    cause: Cause
    # The cause as the end of a sentence about the output.
    predicate: str
    # The nearest informative float tensors upstream, which may be inputs or other outputs.
    boundary: tuple[str, ...]
    # Whether it is computed from informative tensors, and not only from uninformative ones.
    loses_information: bool
    # Whether it is a constant or random value other than padding, such as a class index, and
    # informative outputs already depend on every tensor in `boundary`.
    is_covered: bool

    @property
    def description(self) -> str:
        return f"The output '{self.name}' {self.predicate}"

    def create_error(self, consequence: str) -> InputError:
        message = f"{self.description}, so {consequence}."
        return InputError(ErrorCode.UNINFORMATIVE_SAMPLES, message, _HINTS[self.cause])


@dataclass(frozen=True)
class OutputEvidence:
    # The number of outputs of the user's model. Any further outputs are upstream tensors.
    output_count: int
    has_informative_output: bool = True
    uninformative: list[UninformativeOutput] = field(default_factory=list)
    upstream_names: tuple[str, ...] = ()
    # The original's nodes that may only be rewritten in ways that are exact by construction.
    untested_nodes: frozenset[str] = frozenset()
    # The original's nodes that must keep their precision.
    float_nodes: frozenset[str] = frozenset()

    def remove_upstream_outputs(self, model: ir.Model) -> ir.Model:
        """Return `model` if it has only the original's outputs, or else a copy that does."""
        if len(model.graph.outputs) == self.output_count:
            return model
        model = model.clone()
        while len(model.graph.outputs) > self.output_count:
            model.graph.outputs.pop()
        graph_utils.eliminate_dead_code(model.graph)
        return model

    def check_samples(self, *, is_lossy: bool, are_synthetic: bool) -> None:
        """Raise InputError if the samples cannot support the job."""
        for output in self.uninformative:
            is_invalid = output.cause == Cause.NON_FINITE and not self.has_informative_output
            if is_invalid and not are_synthetic:
                raise output.create_error("there is no value to compare")
            # Ranges that were calibrated without a detection would clip every detection.
            has_no_values = (
                output.cause in (Cause.EMPTY, Cause.NON_FINITE) and output.loses_information
            )
            if is_lossy and (has_no_values or not self.has_informative_output):
                raise output.create_error("the error of a lower precision cannot be measured")


def compute_signatures(
    reference: ReferenceOutputs, samples: Sequence[Sample]
) -> list[list[Signature]]:
    """Return, for each output, its signature in each sample."""
    signatures_by_sample = [
        [compute_signature(output.values) for output in prediction]
        for prediction in reference.iter_outputs(samples)
    ]
    return [list(row) for row in zip(*signatures_by_sample, strict=True)]


def gather_evidence(
    model: ir.Model,
    reference: ReferenceOutputs,
    splits: DatasetSplits,
    samples: Sequence[Sample],
    signatures: Sequence[Sequence[Signature]],
) -> OutputEvidence:
    """Find the uninformative outputs, and append their upstream tensors to the outputs of `model`.

    `signatures` has a row per output, over `samples`, which are those of `splits` in any order.
    """
    outputs = list(model.graph.outputs)
    random_indices = reference.find_nondeterministic_outputs(samples[0])
    causes: list[Cause | None] = [
        Cause.RANDOM if index in random_indices else find_cause(row)
        for index, row in enumerate(signatures)
    ]
    # What the test split never shows is not verified, whatever the other samples show.
    test_samples = set(splits.test)
    test_indices = [index for index, sample in enumerate(samples) if sample in test_samples]
    test_split_causes = {
        index: find_cause([row[position] for position in test_indices])
        for index, row in enumerate(signatures)
        if not causes[index] and find_informative_indices(row).isdisjoint(test_indices)
    }
    causes = [cause or test_split_causes.get(index) for index, cause in enumerate(causes)]
    if not any(causes):
        return OutputEvidence(len(outputs))

    dependence = InputDependence(model.graph, splits.unreached_branches)
    informative_outputs = [value for value, cause in zip(outputs, causes, strict=True) if not cause]
    has_informative_output = any(value in dependence.dependent for value in informative_outputs)
    # A shape or a stored constant is uninformative by design, and so is a copy of an empty cache
    # unless the model returns nothing else.
    checked_values = dependence.computed if has_informative_output else dependence.dependent
    cause_by_index = {
        index: cause
        for index, cause in enumerate(causes)
        if cause and (cause is Cause.RANDOM or outputs[index] in checked_values)
    }
    if not cause_by_index:
        return OutputEvidence(len(outputs))

    search = UpstreamSearch(
        model,
        dependence,
        [outputs[index] for index in cause_by_index],
        splits.test if any(test_split_causes.values()) else samples,
        check_determinism=bool(random_indices),
    )
    verified_values = set(dependence.walk_upstream(informative_outputs))
    uninformative_outputs: list[UninformativeOutput] = []
    untested_values: list[ir.Value] = []
    float_values: list[ir.Value] = []
    upstream_values: dict[ir.Value, None] = {}
    for index, cause in cause_by_index.items():
        output = outputs[index]
        visited = dependence.walk_upstream([output], search.boundary.__contains__)
        boundary = [value for value in visited if value in search.boundary]
        intermediates = [value for value in visited if value not in search.boundary]
        # Unless a selection sets its shape, an output is empty only because an input is.
        can_lose_information = cause is not Cause.EMPTY or output in dependence.selected
        loses_information = can_lose_information and not search.informative.isdisjoint(visited)
        is_padding = any(signature.is_padding for signature in signatures[index])
        is_covered = (
            cause in (Cause.CONSTANT, Cause.RANDOM)
            and (not is_padding or _is_class_index(output))
            and has_informative_output
            and verified_values.issuperset(boundary)
        )
        predicate = cause.description
        if index in test_split_causes:
            predicate += " of the test split"
        uninformative_outputs.append(
            UninformativeOutput(
                index=index,
                name=output.name or "",
                cause=cause,
                predicate=predicate,
                boundary=tuple(value.name or "" for value in boundary),
                loses_information=loses_information,
                is_covered=is_covered,
            )
        )
        if loses_information and not is_covered:
            untested_values += intermediates
            float_values += dependence.walk_upstream([output])
        else:
            untested_values += [value for value in intermediates if value not in verified_values]
        for value in boundary:
            if value.producer() and value not in outputs:
                upstream_values[value] = None
    for value in upstream_values:
        value.type = ir.TensorType(search.boundary[value])
        model.graph.outputs.append(value)
    logger.info(
        "Uninformative outputs: %s. Comparing %d upstream tensors instead",
        [output.name for output in uninformative_outputs],
        len(upstream_values),
    )
    return OutputEvidence(
        output_count=len(outputs),
        has_informative_output=has_informative_output,
        uninformative=uninformative_outputs,
        upstream_names=tuple(value.name or "" for value in upstream_values),
        untested_nodes=_list_node_names(untested_values),
        float_nodes=_list_node_names([*untested_values, *float_values]),
    )


def _list_node_names(values: Iterable[ir.Value]) -> frozenset[str]:
    return frozenset(node.name or "" for value in values if (node := value.producer()))


def _is_class_index(value: ir.Value) -> bool:
    """Whether `value` is a predicted class, for which 0 does not mean that nothing was selected."""
    while (node := value.producer()) and node.op_type in _CLASS_PASS_THROUGH_OPS:
        value = graph_utils.get_inputs(node)[1 if node.op_type in _CLASS_LOOKUP_OPS else 0]
    return node is not None and node.op_type in _CLASSIFIER_OPS
