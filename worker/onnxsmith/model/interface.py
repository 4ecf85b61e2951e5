"""The declared inputs and outputs of a model, and the fixing of their dynamic dimensions."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import onnx
import onnx_ir as ir

from onnxsmith.common.errors import ErrorCode, InputError, format_names, suggest_name
from onnxsmith.graph.metadata import HAS_ENCODED_TYPES
from onnxsmith.model.saving import to_proto

# A static size, the name of a dynamic dimension, or None for an unnamed dynamic dimension.
type DeclaredDim = int | str | None
type ContainerType = Literal["tensor", "sequence", "map"]


@dataclass(frozen=True)
class ModelInput:
    """A graph input. For a sequence or map, `dtype` and `shape` describe its elements."""

    name: str
    container_type: ContainerType
    dtype: np.dtype
    shape: tuple[DeclaredDim, ...] | None
    is_required: bool
    # Whether an initializer provides a default value.
    has_default: bool
    has_string_keys: bool = False

    def format_signature(self) -> str:
        """Return the type for a message, such as "float32 [N, 3]"."""
        element_type = "string" if self.dtype.kind == "O" else self.dtype.name
        if self.container_type != "tensor":
            return f"a {self.container_type} of {element_type}"
        shape = "of any shape" if self.shape is None else format_shape(self.shape)
        return f"{element_type} {shape}"


def format_signatures(inputs: Iterable[ModelInput]) -> str:
    signatures = [f"'{item.name}' as {item.format_signature()}" for item in inputs]
    return ", ".join(signatures) or "no input"


def format_shape(shape: Iterable[DeclaredDim]) -> str:
    return f"[{', '.join('?' if dim is None else str(dim) for dim in shape)}]"


def get_interface_graph(model: ir.Model) -> onnx.GraphProto:
    """Return a graph with the serialized inputs and outputs, and the names of input defaults."""
    graph = model.graph
    if HAS_ENCODED_TYPES.get(graph):  # maps and sparse tensors are decoded for whole models only
        return to_proto(model).graph
    return onnx.GraphProto(
        input=map(ir.serde.serialize_value, graph.inputs),
        output=map(ir.serde.serialize_value, graph.outputs),
        initializer=[
            onnx.TensorProto(name=value.name) for value in graph.inputs if value.is_initializer()
        ],
    )


def get_model_inputs(model: ir.Model) -> list[ModelInput]:
    """Describe each graph input. Raises `InputError` if one has an unsupported type."""
    graph = get_interface_graph(model)
    initializer_names = {tensor.name for tensor in graph.initializer}
    initializer_names |= {tensor.values.name for tensor in graph.sparse_initializer}
    return [
        _parse_input(value_info, has_default=value_info.name in initializer_names)
        for value_info in graph.input
    ]


def _parse_input(value_info: onnx.ValueInfoProto, *, has_default: bool) -> ModelInput:
    value_type = value_info.type
    is_optional = value_type.HasField("optional_type")
    if is_optional:
        value_type = value_type.optional_type.elem_type
    container_type: ContainerType = "tensor"
    has_string_keys = False
    if value_type.HasField("sequence_type"):
        container_type = "sequence"
        value_type = value_type.sequence_type.elem_type
    elif value_type.HasField("map_type"):
        container_type = "map"
        has_string_keys = value_type.map_type.key_type == onnx.TensorProto.STRING
        value_type = value_type.map_type.value_type
    tensor_type = value_type.tensor_type
    if not tensor_type.elem_type:
        message = f"The input '{value_info.name}' has a type that samples cannot represent."
        hint = "Export the model with tensors, or sequences or maps of tensors, as its inputs."
        raise InputError(ErrorCode.UNSUPPORTED_INPUT, message, hint)
    return ModelInput(
        name=value_info.name,
        container_type=container_type,
        dtype=onnx.helper.tensor_dtype_to_np_dtype(tensor_type.elem_type),
        shape=() if container_type == "map" else get_declared_shape(tensor_type),
        is_required=not (is_optional or has_default),
        has_default=has_default,
        has_string_keys=has_string_keys,
    )


def get_declared_shape(tensor_type: onnx.TypeProto.Tensor) -> tuple[DeclaredDim, ...] | None:
    """Return the declared shape, or None if there is none. A negative size counts as dynamic."""
    if not tensor_type.HasField("shape"):
        return None
    return tuple(
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or None
        for dim in tensor_type.shape.dim
    )


def fix_shapes(model: ir.Model, shapes: Mapping[str, int | Sequence[int]]) -> None:
    """Make dynamic dimensions of the graph inputs and outputs static, in place.

    `shapes` maps a dimension name to its size, or an input name to its full shape or to the size of
    its only dynamic axis. Raises `InputError` for an unknown name or a conflicting size.
    """
    inputs = {value.name or "": value for value in model.graph.inputs}
    dim_names = {_get_dim_name(dim) for value in inputs.values() for dim in value.shape or ()}
    dim_names.discard("")
    sizes: dict[str, int] = {}
    for key, requested in shapes.items():
        if isinstance(requested, int) and key in dim_names:
            _assign_size(sizes, key, requested)
        elif key in inputs:
            static_shape = _resolve_input_shape(inputs[key], requested)
            for dim, size in zip(inputs[key].shape or (), static_shape, strict=False):
                dim_name = _get_dim_name(dim)
                if dim_name.isidentifier():  # exporters write "?" for every unnamed dimension
                    _assign_size(sizes, dim_name, size)
            inputs[key].shape = ir.Shape(static_shape)
        else:
            raise _create_unknown_key_error(key, dim_names, inputs)
    for value in (*model.graph.inputs, *model.graph.outputs):
        if value.shape is not None and any(_get_dim_name(dim) in sizes for dim in value.shape):
            value.shape = ir.Shape([sizes.get(_get_dim_name(dim), dim) for dim in value.shape])


def _get_dim_name(dim: int | ir.SymbolicDim) -> str:
    return "" if isinstance(dim, int) else dim.value or ""


def _assign_size(sizes: dict[str, int], dim_name: str, size: int) -> None:
    assigned_size = sizes.setdefault(dim_name, size)
    if assigned_size != size:
        message = (
            f"The spec's 'shapes' assigns two sizes to the dimension '{dim_name}': "
            f"{assigned_size} and {size}."
        )
        raise InputError(ErrorCode.BAD_SPEC, message, "Use the same size for both entries.")


def _create_unknown_key_error(
    key: str, dim_names: Collection[str], input_names: Collection[str]
) -> InputError:
    if key in dim_names:
        message = f"The spec's 'shapes' has a list for the dimension '{key}'; expected one size."
        hint = (
            f"Give a size for {format_names(sorted(dim_names))}, "
            f"or a list for {format_names(input_names)}."
        )
    else:
        message = f"The spec's 'shapes' has '{key}', which is not an input or a dynamic dimension."
        hint = suggest_name(key, [*dim_names, *input_names])
    return InputError(ErrorCode.BAD_SPEC, message, hint)


def _resolve_input_shape(value: ir.Value, requested: int | Sequence[int]) -> list[int]:
    """Return the static shape of a graph input from its entry in `shapes`."""
    declared_dims = list(value.shape or ())
    static_sizes = {
        axis: dim for axis, dim in enumerate(declared_dims) if isinstance(dim, int) and dim >= 0
    }
    rank = len(declared_dims)
    if isinstance(requested, int):
        if rank - len(static_sizes) == 1:
            return [static_sizes.get(axis, requested) for axis in range(rank)]
    elif value.shape is None or (
        len(requested) == rank
        and all(requested[axis] == size for axis, size in static_sizes.items())
    ):
        return list(requested)
    declared_shape = format_shape(
        dim if isinstance(dim, int) else dim.value for dim in declared_dims
    )
    message = (
        f"The spec's 'shapes' has {requested} for the input '{value.name}', "
        f"whose declared shape is {declared_shape}."
    )
    hint = "List every dimension, and do not change the static ones."
    raise InputError(ErrorCode.BAD_SPEC, message, hint)
