"""Checks of the sizes that a model declares, before anything of that size is allocated."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import onnx

from onnxsmith.common import limits
from onnxsmith.common.errors import ErrorCode, InputError
from onnxsmith.graph.constants import compute_byte_count
from onnxsmith.model import protos, weight_store

# NumPy's limit, which applies to all inputs, outputs and weights.
_MAX_RANK = 64
_INT64_BYTES = 8

# Domain, name and overload.
type _FunctionId = tuple[str, str, str]


class _ExpandedSize(NamedTuple):
    """The size of a graph or function after inlining all function calls."""

    node_count: int
    # The number of levels of subgraphs and function calls below it.
    depth: int


def check_size_limits(model: onnx.ModelProto, file_name: str) -> None:
    """Raise `InputError` if `model` exceeds a limit on depth, node count, rank or tensor size."""
    _check_expanded_size(model, file_name)
    for value_info in (*model.graph.input, *model.graph.output):
        _check_rank(file_name, value_info.name, _get_rank(value_info.type))
    external_bytes = 0
    for tensor in protos.iter_tensors(model):
        _check_rank(file_name, tensor.name, len(tensor.dims))
        size_bytes = compute_byte_count(tensor.data_type, math.prod(tensor.dims))
        _check_tensor_size(file_name, tensor.name, size_bytes)
        if weight_store.is_external(tensor):
            external_bytes += size_bytes
    # The size of the data file is no bound, since many tensors may reference the same bytes.
    limits.UNPACKED_SIZE.check_amount(external_bytes, f"The external data of '{file_name}' totals")
    for tensor_name, size_bytes in _iter_generated_tensor_sizes(model):
        _check_tensor_size(file_name, tensor_name, size_bytes)


def _get_rank(value_type: onnx.TypeProto) -> int:
    for container in ("sequence_type", "optional_type"):
        if value_type.HasField(container):
            return _get_rank(getattr(value_type, container).elem_type)
    return len(value_type.tensor_type.shape.dim)


def _check_rank(file_name: str, tensor_name: str, rank: int) -> None:
    if rank > _MAX_RANK:
        message = f"'{tensor_name}' in '{file_name}' has rank {rank}; the maximum is {_MAX_RANK}."
        raise InputError(ErrorCode.OVER_LIMIT, message, "Export the model with fewer dimensions.")


def _check_tensor_size(file_name: str, tensor_name: str, size_bytes: int) -> None:
    limits.TENSOR_SIZE.check_amount(size_bytes, f"Tensor '{tensor_name}' in '{file_name}' has")


def _iter_generated_tensor_sizes(model: onnx.ModelProto) -> Iterator[tuple[str, int]]:
    """Yield the name and dense size in bytes of each sparse tensor and ConstantOfShape output."""
    for sparse_tensor in protos.iter_sparse_tensors(model):
        values = sparse_tensor.values
        yield values.name, compute_byte_count(values.data_type, math.prod(sparse_tensor.dims))
    fill_nodes = [node for node in protos.iter_nodes(model) if node.op_type == "ConstantOfShape"]
    if not fill_nodes:
        return
    constants = _collect_constants(model)
    for node in fill_nodes:
        if not node.input or not node.output:
            continue
        shape = _read_shape(constants.get(node.input[0], onnx.TensorProto()))
        data_type = node.attribute[0].t.data_type if node.attribute else onnx.TensorProto.FLOAT
        yield node.output[0], compute_byte_count(data_type, math.prod(shape))


def _collect_constants(model: onnx.ModelProto) -> dict[str, onnx.TensorProto]:
    """Return the initializers and the values of Constant nodes, by name."""
    constants = {
        tensor.name: tensor for graph in protos.iter_graphs(model) for tensor in graph.initializer
    }
    for node in protos.iter_nodes(model):
        if node.op_type == "Constant" and node.output and node.attribute:
            attribute = node.attribute[0]
            tensor = onnx.TensorProto(int64_data=attribute.ints) if attribute.ints else attribute.t
            constants[node.output[0]] = tensor
    return constants


def _read_shape(tensor: onnx.TensorProto) -> Sequence[int]:
    """Return up to `_MAX_RANK` elements of an int64 tensor, which may be malformed."""
    if tensor.int64_data:
        return list(tensor.int64_data[:_MAX_RANK])
    raw_data = tensor.raw_data
    element_count = min(len(raw_data) // _INT64_BYTES, _MAX_RANK)
    return memoryview(raw_data[: element_count * _INT64_BYTES]).cast("q").tolist()


def _check_expanded_size(model: onnx.ModelProto, file_name: str) -> None:
    """Check the depth and node count after inlining, without inlining.

    Functions that each call the next one twice expand a small file into billions of nodes.
    """
    functions = {
        (function.domain, function.name, function.overload): function
        for function in model.functions
    }
    # None marks a function that is being measured.
    function_sizes: dict[_FunctionId, _ExpandedSize | None] = {}
    depth_subject = f"'{file_name}' nests"

    def measure_function(function_id: _FunctionId, level: int) -> _ExpandedSize:
        if function_id not in function_sizes:
            function_sizes[function_id] = None
            function_sizes[function_id] = measure_body(functions[function_id], level)
        size = function_sizes[function_id]
        if size is None:
            message = (
                f"In '{file_name}', the function '{functions[function_id].name}' calls itself."
            )
            raise InputError(ErrorCode.INVALID_MODEL, message, "Replace the recursion with a Loop.")
        return size

    def measure_body(body: protos.Body, level: int) -> _ExpandedSize:
        limits.GRAPH_DEPTH.check_amount(level, depth_subject)
        node_count = len(body.node)
        depth = 0
        for node in body.node:
            subgraphs = protos.get_subgraphs(node.attribute)
            nested_sizes = [measure_body(subgraph, level + 1) for subgraph in subgraphs]
            if functions:
                function_id = (node.domain, node.op_type, node.overload)
                if function_id in functions:
                    nested_sizes.append(measure_function(function_id, level + 1))
            for nested_size in nested_sizes:
                node_count += nested_size.node_count
                depth = max(depth, nested_size.depth + 1)
        return _ExpandedSize(node_count, depth)

    model_size = measure_body(model.graph, 0)
    limits.GRAPH_DEPTH.check_amount(model_size.depth, depth_subject)
    limits.NODE_COUNT.check_amount(model_size.node_count, f"'{file_name}' expands to")
