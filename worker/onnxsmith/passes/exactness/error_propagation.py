"""Analysis of which values must stay bit-identical, because a consumer amplifies their error.

It combines two dataflow analyses. The forward one finds where data can equal a threshold exactly,
and the backward one finds the values that reach an amplifier. docs/rules.md gives the reasoning.
"""

from collections.abc import Iterable, Mapping
from enum import Enum, IntEnum, auto

import onnx_ir as ir

from onnxsmith.graph import graph_utils
from onnxsmith.graph.constants import is_constant
from onnxsmith.graph.op_types import REDUCTION_OPS
from onnxsmith.passes.base import Exactness
from onnxsmith.passes.exactness.amplifiers import (
    QUANTIZE_OPS,
    Amplification,
    is_bounded_away_from_zero,
    iter_amplified_inputs,
    may_be_float,
)
from onnxsmith.passes.exactness.trained_layers import is_trained_layer


class _Distribution(IntEnum):
    # No trained layer is upstream, so the data may be integers or multiples of another step.
    DISCRETE = 0
    # Downstream of a trained layer, but possibly saturated at a constant such as 0 or 1.
    SATURATING = 1
    # A trained layer's output, which equals a given threshold only by chance.
    CONTINUOUS = 2


class _Reachability(Enum):
    """The downstream nodes that are tracked in addition to each `Amplification`."""

    TRAINED_LAYER = auto()
    # A discontinuity or singularity with no trained layer after it.
    FINAL_AMPLIFIER = auto()


type _Mark = Amplification | _Reachability
# The marks that forbid an inexact rewrite of a value with each distribution.
_BLOCKING_MARKS: dict[_Distribution, tuple[_Mark, ...]] = {
    _Distribution.DISCRETE: tuple(Amplification),
    _Distribution.SATURATING: (Amplification.DISCONTINUITY, Amplification.SINGULARITY),
    _Distribution.CONTINUOUS: (_Reachability.FINAL_AMPLIFIER,),
}
_SUM_OPS = frozenset({"Add", "Sub", "Sum"})
_PRODUCT_OPS = frozenset({"Div", "MatMul", "Mul"})
_AGGREGATION_OPS = REDUCTION_OPS | {"AveragePool", "GlobalAveragePool"}
# Operators whose output is continuous if their first input is.
_NON_SATURATING_OPS = _AGGREGATION_OPS | frozenset(
    "BatchNormalization Cast Expand Flatten Gather GroupNormalization Identity "
    "InstanceNormalization LayerNormalization Neg Reshape RMSNormalization Slice Split Squeeze "
    "Transpose Unsqueeze".split()
)


class ErrorPropagationAnalysis:
    """Runs lazily on the first query, and is updated incrementally by `record_rewrite`."""

    def __init__(self, graph: ir.Graph) -> None:
        self._graph = graph
        # None until the first query.
        self._has_amplifiers: bool | None = None
        self._distributions: dict[ir.Value, _Distribution] = {}
        # For each mark, the marked values and the node that each one reaches.
        self._marks: dict[_Mark, dict[ir.Value, ir.Node]] = {
            mark: {} for mark in (*Amplification, *_Reachability)
        }
        self._parent_nodes: dict[ir.Graph | None, ir.Node] = {}

    def find_amplifier(self, value: ir.Value, exactness: Exactness) -> ir.Node | None:
        """Return a node that would amplify the error of rewriting `value` with `exactness`."""
        if self._has_amplifiers is None:
            nodes = list(graph_utils.iter_nodes(self._graph))
            self._has_amplifiers = any(any(iter_amplified_inputs(node)) for node in nodes)
            if self._has_amplifiers:
                self._analyze_nodes(nodes, {})
        distribution = self._get_distribution(value)
        if exactness is Exactness.APPROXIMATE_TAILS:
            distribution = min(distribution, _Distribution.SATURATING)
        for mark in _BLOCKING_MARKS[distribution]:
            if amplifier := self._marks[mark].get(value):
                return amplifier
        return None

    def record_rewrite(
        self, new_nodes: list[ir.Node], replacements: Mapping[ir.Value, ir.Value]
    ) -> None:
        """Extend the analysis to `new_nodes` and to the values that replace existing ones."""
        if not self._has_amplifiers:
            return
        nodes = []
        for node in new_nodes:
            nodes += [node, *graph_utils.get_subgraph_nodes(node)]
        self._analyze_nodes(nodes, replacements)

    def _analyze_nodes(
        self, nodes: list[ir.Node], replacements: Mapping[ir.Value, ir.Value]
    ) -> None:
        for node in nodes:
            for _, body in graph_utils.get_subgraphs(node):
                self._parent_nodes[body] = node
            self._distributions.update(dict.fromkeys(node.outputs, self._infer_distribution(node)))
        for old_value, new_value in replacements.items():
            self._distributions[new_value] = self._get_distribution(old_value)
            for mark, marked_values in self._marks.items():
                if old_value in marked_values:
                    self._propagate_mark(mark, new_value, marked_values[old_value])
        for layer in filter(is_trained_layer, nodes):
            data = graph_utils.get_inputs(layer)[0]
            self._propagate_mark(_Reachability.TRAINED_LAYER, data, layer)
        for node in nodes:
            for value, amplification in iter_amplified_inputs(node):
                self._propagate_mark(amplification, value, node)
                is_final = node.outputs[0] not in self._marks[_Reachability.TRAINED_LAYER]
                if is_final and amplification is not Amplification.GRID_SENSITIVITY:
                    self._propagate_mark(_Reachability.FINAL_AMPLIFIER, value, node)

    def _get_distribution(self, value: ir.Value) -> _Distribution:
        return self._distributions.get(value, _Distribution.DISCRETE)

    def _infer_distribution(self, node: ir.Node) -> _Distribution:
        if is_trained_layer(node):
            return _Distribution.CONTINUOUS
        op_type = node.op_type
        input_distributions = [
            self._get_distribution(value)
            for value in graph_utils.get_inputs(node)
            if not is_constant(value)
        ]
        if max(input_distributions, default=_Distribution.DISCRETE) is _Distribution.DISCRETE:
            return _Distribution.DISCRETE
        if not may_be_float(node.outputs[0]) and op_type not in QUANTIZE_OPS:
            return _Distribution.DISCRETE
        for _, amplification in iter_amplified_inputs(node):
            if amplification is Amplification.DISCONTINUITY:
                return _Distribution.DISCRETE
        has_discrete_input = _Distribution.DISCRETE in input_distributions
        if op_type in _SUM_OPS or (op_type in _PRODUCT_OPS and not has_discrete_input):
            return max(input_distributions)
        if op_type in _NON_SATURATING_OPS:
            return input_distributions[0]
        if op_type == "Concat":
            return min(input_distributions)
        return _Distribution.SATURATING

    def _propagate_mark(self, mark: _Mark, start_value: ir.Value, consumer: ir.Node) -> None:
        """Record that `start_value` and its upstream values reach `consumer`."""
        marked_values = self._marks[mark]
        worklist = [start_value]
        while worklist:
            value = worklist.pop()
            if value in marked_values or is_constant(value):
                continue
            # An integer has no rounding error, but a mask or an index can lead to a layer.
            if mark is _Reachability.TRAINED_LAYER or may_be_float(value):
                marked_values[value] = consumer
                worklist += self._get_upstream_values(mark, value)

    def _get_upstream_values(self, mark: _Mark, value: ir.Value) -> Iterable[ir.Value]:
        """Return the values that inherit `mark` directly from `value`."""
        node = value.producer() or self._parent_nodes.get(value.graph)
        if node is None:
            return ()
        operands = graph_utils.get_inputs(node)
        if subgraphs := graph_utils.get_subgraphs(node):
            # Any input or body output may become any output or, in a loop, any body input.
            return [*operands, *(output for _, body in subgraphs for output in body.outputs)]
        if mark is _Reachability.TRAINED_LAYER:
            return operands
        if is_trained_layer(node):
            return ()
        if mark is _Reachability.FINAL_AMPLIFIER and node.op_type in _AGGREGATION_OPS:
            return ()
        is_singular = mark in (Amplification.SINGULARITY, _Reachability.FINAL_AMPLIFIER)
        if is_singular and is_bounded_away_from_zero(node):
            return ()
        if node.op_type in _SUM_OPS:
            # With another term that is continuous, the sum is neither discrete nor near 0 where
            # this term is.
            continuous_terms = {
                term
                for term in operands
                if self._get_distribution(term) is _Distribution.CONTINUOUS
            }
            return [term for term in operands if continuous_terms <= {term}]
        return operands
