"""Converts selected nodes and weights to FP16, with Cast nodes only at precision boundaries."""

from collections.abc import Collection, Mapping

import numpy as np
import onnx_ir as ir

from onnxsmith.graph import graph_utils, use_lists
from onnxsmith.graph.constants import get_constant, is_constant
from onnxsmith.graph.editor import copy_value_info, keep_denotation, replace_graph_output
from onnxsmith.graph.graph_utils import FLOAT
from onnxsmith.model.loading import get_weight_store
from onnxsmith.numerics.formats import FP16
from onnxsmith.numerics.fp16_support import find_fp16_inputs
from onnxsmith.passes.driver import TrackedModel
from onnxsmith.precision.base import ConversionResult
from onnxsmith.precision.converter import ModelConverter
from onnxsmith.schemas.report import LayerPrecision

FLOAT16 = FP16.tensor_type
# Their output type is independent of their input type.
_TYPE_AGNOSTIC_OPS = ("Cast", "Shape", "Size")


class FloatCastConverter(ModelConverter):
    """`weight_cache` holds FP16 weights by name, and is shared between the plans of a scheme."""

    def __init__(
        self, base_model: TrackedModel, weight_cache: dict[str, ir.TensorProtocol]
    ) -> None:
        super().__init__(base_model)
        self._weight_cache = weight_cache
        # The values whose type has changed from float32 to FP16.
        self._converted_values: set[ir.Value] = set()
        self._casts_by_source: dict[ir.Value, ir.Value] = {}

    def convert_model(
        self, node_names: Collection[str], weight_names: Collection[str], *, convert_io_types: bool
    ) -> ConversionResult:
        nodes = list(self._nodes_by_name.values())
        fp16_inputs = {
            node: find_fp16_inputs(node, self.opset) or []
            for node in nodes
            if node.name in node_names
        }
        self._convert_weights(weight_names, fp16_inputs)
        main_graph = self.model.graph
        if convert_io_types:
            for value in main_graph.inputs:
                if value.type == FLOAT and not value.is_initializer():
                    self._convert_type(value)
        for node in nodes:
            if node in fp16_inputs:
                with self.record_conversion([node], LayerPrecision.FP16, "its values fit FP16"):
                    self._cast_inputs(node, fp16_inputs[node])
                    self._convert_outputs(node)
            elif self._has_converted_weight(node):
                reason = "its weights are stored as FP16"
                with self.record_conversion([node], LayerPrecision.FP16_WEIGHTS, reason):
                    self._cast_inputs(node)
            else:
                self._cast_inputs(node)
        for graph in graph_utils.get_all_graphs(main_graph):
            output_type = FLOAT16 if convert_io_types and graph is main_graph else FLOAT
            self._cast_graph_outputs(graph, output_type)
        return self.finish_conversion()

    def _convert_weights(
        self, weight_names: Collection[str], fp16_inputs: Mapping[ir.Node, Collection[int]]
    ) -> None:
        """Convert the constants in `weight_names`, and those that are used only as FP16."""
        for name, value in self._values_by_name.items():
            if not is_constant(value) or value.type != FLOAT or value.is_graph_output():
                continue
            has_only_fp16_uses = all(
                index in fp16_inputs.get(node, ()) for node, index in value.uses()
            )
            if name not in weight_names and not has_only_fp16_uses:
                continue
            if name not in self._weight_cache:
                tensor = ir.Tensor(np.asarray(get_constant(value), FP16.dtype.numpy()))
                self._weight_cache[name] = get_weight_store(self.model).store_tensor(tensor)
            value.const_value = self._weight_cache[name]
            self._convert_type(value)

    def _has_converted_weight(self, node: ir.Node) -> bool:
        return any(is_constant(value) and value in self._converted_values for value in node.inputs)

    def _convert_type(self, value: ir.Value) -> None:
        value.type = keep_denotation(value, FLOAT16)
        self._converted_values.add(value)

    def _convert_outputs(self, node: ir.Node) -> None:
        for value in graph_utils.get_outputs(node):
            if value.type == FLOAT:
                self._convert_type(value)
        if node.op_type == "Cast":
            node.attributes["to"] = ir.AttrInt64("to", FP16.dtype)

    def _cast_inputs(self, node: ir.Node, fp16_indices: Collection[int] = ()) -> None:
        """Make the inputs at `fp16_indices` FP16, and give all others their original type."""
        for index, value in enumerate(node.inputs):
            if value is None:
                continue
            if graph_utils.get_op_name(node) in _TYPE_AGNOSTIC_OPS:
                use_lists.set_input(node, index, _skip_lossless_casts(value))
            elif index in fp16_indices:
                use_lists.set_input(node, index, self._cast_value(value, FLOAT16, node))
            elif value in self._converted_values:
                use_lists.set_input(node, index, self._cast_value(value, FLOAT, node))
            elif value.type == FLOAT16:
                use_lists.set_input(node, index, _skip_lossless_casts(value))

    def _cast_value(
        self, value: ir.Value, tensor_type: ir.TensorType, consumer: ir.Node | None = None
    ) -> ir.Value:
        """Return `value` as `tensor_type`, with at most one Cast for all its consumers."""
        source = _skip_lossless_casts(value)
        if source.type == tensor_type:
            return source
        if value.type == tensor_type:
            return value
        if source not in self._casts_by_source:
            self.name_prefix = source.name or ""
            cast = self.add_cast(source, tensor_type.dtype)
            cast.type = tensor_type
            self._casts_by_source[source] = cast
            if consumer and is_constant(source) and consumer.graph is source.graph:
                self.insert_before(consumer)  # so that not all weights are in FP32 at once
            else:
                self.insert_after(source)
        return self._casts_by_source[source]

    def _cast_graph_outputs(self, graph: ir.Graph, tensor_type: ir.TensorType) -> None:
        """Give `tensor_type` to each output of `graph` that was float32 in the base model."""
        for value in dict.fromkeys(graph.outputs):
            was_float32 = value in self._converted_values or value.type == FLOAT
            if value.type == tensor_type or not was_float32:
                continue
            output = self._cast_value(value, tensor_type)
            if output.is_graph_output() or output.graph is not graph or not output.producer():
                output = self.add_op("Identity", output)
                self.insert_nodes(graph)
            if not value.is_graph_input():
                self.transfer_name(value, output)
            copy_value_info(value, output, value_type=tensor_type)
            replace_graph_output(graph, value, output)


def _skip_lossless_casts(value: ir.Value) -> ir.Value:
    """Return the FP16 value that `value` is an exact Cast of, or else `value`."""
    while cast := graph_utils.get_producer(value, "Cast"):
        source = cast.inputs[0]
        if source is None or source.type != FLOAT16 or value.type not in (FLOAT16, FLOAT):
            break
        value = source
    return value
