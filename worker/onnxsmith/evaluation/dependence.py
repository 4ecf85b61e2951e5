"""Finds which values of a graph depend on the values of its inputs, and through which nodes."""

from collections.abc import Callable, Collection, Iterable

import onnx_ir as ir

from onnxsmith.graph import graph_utils
from onnxsmith.graph.constants import get_scalar, is_constant
from onnxsmith.graph.metadata import BRANCH_LABEL
from onnxsmith.graph.op_types import DATA_MOVEMENT_OPS

_SHAPE_QUERY_OPS = frozenset({"Shape", "Size"})
_COPYING_OPS = (DATA_MOVEMENT_OPS - {"Gather"}) | {
    "If",
    "Optional",
    "OptionalGetElement",
    "SequenceAt",
    "SequenceConstruct",
}
_SELECTION_OPS = frozenset({"Compress", "Loop", "NonMaxSuppression", "NonZero", "Unique"})
_KNOWN_DOMAINS = frozenset({"", "ai.onnx.ml", "com.microsoft"})
# For each operator, the inputs whose values set the shape of its result.
_SHAPE_INPUTS = {
    **dict.fromkeys(["ConstantOfShape", "If"], slice(1)),
    **dict.fromkeys(["Expand", "Reshape", "Slice", "Split", "Tile", "TopK"], slice(1, None)),
    "Pad": slice(1, 2),
    "Range": slice(None),
}


class InputDependence:
    """Classifies the values of `graph` by how they depend on its inputs.

    The outputs of subgraphs in `unreached_branches` are no sources, since rule selection and
    `IgnoredScope` already restrict the changes in those.
    """

    def __init__(self, graph: ir.Graph, unreached_branches: Collection[str]) -> None:
        self._unreached_branches = unreached_branches
        # Values that change with random numbers or the inputs' values, and not only their shapes.
        self.dependent = {value for value in graph.inputs if not value.is_initializer()}
        # Those of them that are more than a copy of an input's elements.
        self.computed: set[ir.Value] = set()
        # Those whose shape depends on computed values.
        self.selected: set[ir.Value] = set()
        self._propagate_dependence(graph)

    def list_sources(self, value: ir.Value) -> list[ir.Value]:
        """Return the inputs of the producer of `value`, and the outputs of its subgraphs."""
        if (node := value.producer()) is None:
            return []
        sources = graph_utils.get_inputs(node)
        for _, body in graph_utils.get_subgraphs(node):
            if BRANCH_LABEL.get(body) not in self._unreached_branches:
                sources.extend([body.outputs[value.index() or 0]] if _is_if(node) else body.outputs)
        return sources

    def walk_upstream(
        self, starts: Iterable[ir.Value], should_stop: Callable[[ir.Value], bool] | None = None
    ) -> list[ir.Value]:
        """Return `starts` and the dependent values upstream of them, nearest first."""
        seen = dict.fromkeys(starts)
        values = list(seen)
        for value in values:
            if should_stop and should_stop(value):
                continue
            for source in self.list_sources(value):
                if source in self.dependent and source not in seen:
                    seen[source] = None
                    values.append(source)
        return values

    def _propagate_dependence(self, graph: ir.Graph) -> None:
        for node in graph:
            for _, body in graph_utils.get_subgraphs(node):
                # A carried value may take on anything that the node or its body reads.
                consumers = [node, *graph_utils.iter_nodes(body)]
                if any(not self.dependent.isdisjoint(consumer.inputs) for consumer in consumers):
                    self.dependent.update(body.inputs)
                    self.computed.update(body.inputs)
                self._propagate_dependence(body)
            for value in node.outputs:
                self._classify_value(node, value)

    def _classify_value(self, node: ir.Node, value: ir.Value) -> None:
        op_name = graph_utils.get_op_name(node)
        sources = self.list_sources(value)
        is_selected = not self.selected.isdisjoint(sources)
        if self.dependent.isdisjoint(sources) and op_name not in graph_utils.RANDOM_OPS:
            return
        if not is_selected and (op_name in _SHAPE_QUERY_OPS or _multiplies_by_zero(node)):
            return
        self.dependent.add(value)
        if op_name not in _COPYING_OPS or not self.computed.isdisjoint(sources):
            self.computed.add(value)
        shape_inputs = node.inputs[_SHAPE_INPUTS.get(op_name, slice(0))]
        is_selected |= node.op_type in _SELECTION_OPS or not self.computed.isdisjoint(shape_inputs)
        is_selected |= node.domain not in _KNOWN_DOMAINS  # a function that was not inlined
        if is_selected and op_name not in _SHAPE_QUERY_OPS:
            self.selected.add(value)


def _is_if(node: ir.Node) -> bool:
    return graph_utils.get_op_name(node) == "If"


def _multiplies_by_zero(node: ir.Node) -> bool:
    """Whether `node` is `x * 0`, which is how exporters write `zeros_like`."""
    is_product = graph_utils.get_op_name(node) == "Mul"
    return is_product and any(
        is_constant(value) and get_scalar(value) == 0 for value in node.inputs
    )
