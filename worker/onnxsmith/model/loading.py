"""Conversion of a model file to the onnx-ir model that the passes transform.

The result is equivalent to the file. It has no Constant nodes, no functions that can be inlined,
and a unique name for every node and value.
"""

import logging

import onnx
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from onnxsmith.graph import graph_utils, use_lists
from onnxsmith.graph.graph_utils import NameGenerator
from onnxsmith.graph.metadata import HAS_ENCODED_TYPES, MetadataKey
from onnxsmith.model.external_data import create_invalid_model_error
from onnxsmith.model.model_file import ModelFile
from onnxsmith.model.unsupported_types import encode_unsupported_types
from onnxsmith.model.weight_store import WeightStore

logger = logging.getLogger(__name__)

# Before this IR version, every initializer had to be a graph input, and none could be overridden.
OVERRIDABLE_INITIALIZERS_IR_VERSION = 4
_WEIGHT_STORE = MetadataKey[WeightStore]("store")


def load_model(model_file: ModelFile, *, freeze_initializers: bool = False) -> ir.Model:
    """Deserialize `model_file`.

    With `freeze_initializers`, initializers that are also inputs become constants. Raises
    `InputError` if the model is malformed.
    """
    try:
        model = deserialize_model(model_file.stripped_proto, model_file.weight_store)
    except ir.serde.SerdeError as error:  # the runtime does not validate fields that it ignores
        root_cause: BaseException = error
        while root_cause.__cause__:
            root_cause = root_cause.__cause__
        raise create_invalid_model_error(model_file.path, str(root_cause)) from None
    if model.ir_version < OVERRIDABLE_INITIALIZERS_IR_VERSION:
        for graph in graph_utils.get_all_graphs(model.graph):
            _remove_initializer_inputs(graph)
        model.ir_version = OVERRIDABLE_INITIALIZERS_IR_VERSION
    elif freeze_initializers:
        _remove_initializer_inputs(model.graph)
    return model


def deserialize_model(stripped_proto: onnx.ModelProto, weight_store: WeightStore) -> ir.Model:
    """Convert a proto whose external data is in `weight_store`. The proto is not modified."""
    proto = onnx.ModelProto()
    proto.CopyFrom(stripped_proto)
    has_encoded_types = encode_unsupported_types(proto)
    model = ir.serde.deserialize_model(proto)
    _WEIGHT_STORE.set(model.graph, weight_store)
    HAS_ENCODED_TYPES.set(model.graph, has_encoded_types)
    if "ai.onnx" in model.opset_imports:
        model.opset_imports[""] = model.opset_imports.pop("ai.onnx")
    graph_utils.sort_topologically(model.graph)
    if model.functions:
        InlinePass(lambda function: _can_inline(function, model))(model)
        logger.debug("%d functions remain after inlining", len(model.functions))
    _assign_unique_names(model)
    for graph in graph_utils.get_all_graphs(model.graph):
        _lift_constants(graph)
        graph_utils.remove_unused_constants(graph)
        weight_store.store_initializers(graph)
        for node in graph:
            _clear_declared_shapes(node)
    return model


def get_weight_store(model: ir.Model) -> WeightStore:
    """Return the store that holds the large tensors of `model` and of all its clones."""
    return _WEIGHT_STORE.require(model.graph)


def _remove_initializer_inputs(graph: ir.Graph) -> None:
    for value in list(graph.inputs):
        if value.is_initializer():
            graph.inputs.remove(value)


def _can_inline(function: ir.Function, model: ir.Model) -> bool:
    for domain, version in function.opset_imports.items():
        if model.opset_imports.get(domain, version) != version:
            return False
    return not any(
        attribute.is_ref() and attribute.type == ir.AttributeType.GRAPH
        for node in function.all_nodes()
        for attribute in node.attributes.values()
    )


def _assign_unique_names(model: ir.Model) -> None:
    name_generator = NameGenerator.from_model(model)
    value_names: set[str | None] = {None, ""}
    # The main graph is visited first, so its values keep their names.
    for value in graph_utils.iter_values(model.graph):
        if value.name in value_names:
            value.name = name_generator.create_name(value.name or "value")
        value_names.add(value.name)
    node_names: set[str | None] = {None, ""}
    for node in graph_utils.iter_nodes(model.graph):
        if node.name in node_names:
            node.name = name_generator.create_name(node.name or node.op_type)
        node_names.add(node.name)


def _lift_constants(graph: ir.Graph) -> None:
    """Replace each dense Constant node of `graph` by an initializer."""
    for node in graph:
        if graph_utils.get_op_name(node) != "Constant":
            continue
        attribute = next(iter(node.attributes.values()))
        if not attribute.name.startswith("value"):
            continue
        output = node.outputs[0]
        tensor = _create_string_tensor(attribute) or ir.convenience.get_const_tensor(output)
        assert tensor is not None
        initializer = ir.Value(
            name=output.name,
            const_value=tensor,
            type=ir.TensorType(tensor.dtype),
            shape=output.shape,
            doc_string=output.doc_string,
        )
        use_lists.replace_all_uses_with(output, initializer)
        use_lists.detach_node(node)
        graph.register_initializer(initializer)


def _create_string_tensor(attribute: ir.Attr) -> ir.TensorProtocol | None:
    """Convert a Constant's string attribute as UTF-8. onnx-ir would encode it as ASCII."""
    if attribute.name == "value_string":
        strings = [attribute.value]
        shape = ir.Shape([])
    elif attribute.name == "value_strings":
        strings = attribute.value
        shape = ir.Shape([len(strings)])
    else:
        return None
    encoded = [string if isinstance(string, bytes) else string.encode() for string in strings]
    return ir.StringTensor(encoded, shape=shape)


def _clear_declared_shapes(node: ir.Node) -> None:
    # Declared intermediate shapes are often valid only for the example input of the export.
    if not node.domain:
        for value in node.outputs:
            if not value.is_graph_output():
                value.shape = None
