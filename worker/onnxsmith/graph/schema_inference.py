"""Cached inference of one node's outputs by its ONNX schema, or by the runtime if it has none."""

import math
from functools import lru_cache
from typing import NamedTuple

import onnx
import onnx_ir as ir

from onnxsmith.graph import graph_utils
from onnxsmith.graph.constants import get_tensor_shape, is_constant
from onnxsmith.graph.op_types import BROADCASTING_OPS
from onnxsmith.graph.symbolic_dims import SymbolicDim, get_dims, set_dims
from onnxsmith.runtimes.base import SessionError
from onnxsmith.runtimes.ort_cpu import CPU_RUNTIME

# Longer constants cannot be shapes, axes or scales, so their data is not passed to ONNX.
_MAX_SHAPE_DATA_ELEMENTS = 64
_SINGLE_NODE_IR_VERSION = 8

# Static sizes, and placeholder names for symbolic dimensions.
type _Shape = tuple[int | str, ...]


class _TensorInput(NamedTuple):
    data_type: int
    shape: _Shape | None
    raw_data: bytes | None


# A tensor, the serialized `TypeProto` of any other type, or None for an omitted input.
type _InputKey = _TensorInput | bytes | None


class _InferredOutput(NamedTuple):
    value_type: ir.TypeProtocol | None
    shape: _Shape | None


def infer_from_schema(
    node: ir.Node, schema: onnx.defs.OpSchema | None, opsets: dict[str, int]
) -> None:
    """Set the output types and shapes of `node`. Every input must have a type.

    Symbols are replaced by placeholders in order of appearance, so that nodes which differ only in
    their symbols share a cache entry.
    """
    placeholders: dict[SymbolicDim, str] = {}
    inputs = tuple([_create_input_key(node, value, placeholders) for value in node.inputs])
    inferred_outputs = _infer_outputs(
        schema,
        node.domain,
        node.op_type,
        graph_utils.serialize_attributes(node),
        inputs,
        tuple(value.name != "" for value in node.outputs),
        tuple(opsets.items()),
    )
    symbols = {placeholder: dim for dim, placeholder in placeholders.items()}
    for value, (value_type, shape) in zip(node.outputs, inferred_outputs, strict=False):
        if value_type is not None and (value.type is None or not value.is_graph_output()):
            value.type = value_type
        if shape is not None:
            set_dims(value, [dim if isinstance(dim, int) else symbols.get(dim) for dim in shape])


def _create_input_key(
    node: ir.Node, value: ir.Value | None, placeholders: dict[SymbolicDim, str]
) -> _InputKey:
    """Describe one input of `node`, and add its new symbols to `placeholders`."""
    if value is None:
        return None
    if not isinstance(value.type, ir.TensorType):
        assert value.type is not None
        type_proto = onnx.TypeProto()
        ir.serde.serialize_type_into(type_proto, value.type)
        return type_proto.SerializeToString()
    shape = None
    if (dims := get_dims(value)) is not None:
        shape = tuple(
            dim if isinstance(dim, int) else placeholders.setdefault(dim, f"s{len(placeholders)}")
            for dim in dims
        )
    raw_data = None
    tensor = value.const_value
    if tensor is not None and is_constant(value) and _may_determine_shape(node, tensor):
        raw_data = tensor.tobytes()
    return _TensorInput(int(value.type.dtype), shape, raw_data)


def _may_determine_shape(node: ir.Node, tensor: ir.TensorProtocol) -> bool:
    shape = get_tensor_shape(tensor)
    if len(shape) > 1 or math.prod(shape) > _MAX_SHAPE_DATA_ELEMENTS:
        return False
    return tensor.dtype != ir.DataType.STRING and node.op_type not in BROADCASTING_OPS


@lru_cache(maxsize=4096)
def _infer_outputs(
    schema: onnx.defs.OpSchema | None,
    domain: str,
    op_type: str,
    attributes: tuple[bytes, ...],
    inputs: tuple[_InputKey, ...],
    output_presence: tuple[bool, ...],
    opsets: tuple[tuple[str, int], ...],
) -> list[_InferredOutput]:
    """Return the type and shape of each output, or an empty list if inference fails."""
    node = onnx.NodeProto(op_type=op_type, domain=domain)
    node.attribute.extend(map(onnx.AttributeProto.FromString, attributes))
    for index, is_present in enumerate(output_presence):
        node.output.append(f"out{index}" if is_present else "")
    input_types = {}
    input_data = {}
    for index, key in enumerate(inputs):
        name = "" if key is None else f"in{index}"
        node.input.append(name)
        if isinstance(key, bytes):
            input_types[name] = onnx.TypeProto.FromString(key)
        elif key is not None:
            input_types[name] = onnx.helper.make_tensor_type_proto(key.data_type, key.shape)
            if key.raw_data is not None:
                dims = [int(dim) for dim in key.shape or ()]
                input_data[name] = onnx.TensorProto(
                    data_type=key.data_type, dims=dims, raw_data=key.raw_data
                )
    opset_imports = [onnx.helper.make_opsetid(*opset) for opset in opsets]
    if schema is None:
        return _infer_with_runtime(node, input_types, opset_imports)
    try:
        output_types = onnx.shape_inference.infer_node_outputs(
            schema, node, input_types, input_data, None, opset_imports
        )
    except onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError:
        return []  # a branch that never runs may contain nodes with incompatible shapes
    outputs = [_parse_type_proto(output_types.get(name, onnx.TypeProto())) for name in node.output]
    if any(output.value_type for output in outputs):
        return outputs
    return _infer_with_runtime(node, input_types, opset_imports)


def _parse_type_proto(type_proto: onnx.TypeProto) -> _InferredOutput:
    if not type_proto.HasField("tensor_type"):
        if "map_type" in str(type_proto):  # onnx-ir cannot represent maps, at any depth
            return _InferredOutput(None, None)
        return _InferredOutput(ir.serde.deserialize_type_proto_for_type(type_proto), None)
    tensor_type = type_proto.tensor_type
    value_type = None
    if tensor_type.elem_type:
        value_type = ir.TensorType(ir.DataType(tensor_type.elem_type))
    if not tensor_type.HasField("shape"):
        return _InferredOutput(value_type, None)
    shape = tuple(
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param
        for dim in tensor_type.shape.dim
    )
    return _InferredOutput(value_type, shape)


def _infer_with_runtime(
    node: onnx.NodeProto,
    input_types: dict[str, onnx.TypeProto],
    opset_imports: list[onnx.OperatorSetIdProto],
) -> list[_InferredOutput]:
    """Return the output element types of an operator that only the runtime knows."""
    graph = onnx.GraphProto(name="type_inference", node=[node])
    for name, type_proto in input_types.items():
        graph.input.append(onnx.helper.make_value_info(name, type_proto))
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in node.output if name)
    model = onnx.ModelProto(
        graph=graph, opset_import=opset_imports, ir_version=_SINGLE_NODE_IR_VERSION
    )
    try:
        type_names = iter(CPU_RUNTIME.create_session(model, optimize=False).output_types)
    except SessionError:
        return []
    value_types = [_parse_type_name(next(type_names)) if name else None for name in node.output]
    return [_InferredOutput(value_type, None) for value_type in value_types]


def _parse_type_name(type_name: str) -> ir.TensorType | None:
    """Parse a tensor type such as "tensor(float)". Returns None for any other type."""
    element_name = type_name.removeprefix("tensor(").removesuffix(")")
    dtype = ir.DataType.__members__.get(element_name.upper())
    return None if dtype is None else ir.TensorType(dtype)
