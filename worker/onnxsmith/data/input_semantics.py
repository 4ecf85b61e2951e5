"""Infers the meaning of a model input from its name and its consumers."""

import re
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from onnxsmith.graph import graph_utils
from onnxsmith.graph.constants import get_constant, get_scalar
from onnxsmith.graph.op_types import DATA_MOVEMENT_OPS
from onnxsmith.graph.symbolic_dims import get_dims
from onnxsmith.model.interface import ModelInput

_VALUE_PRESERVING_OPS = DATA_MOVEMENT_OPS | {"Cast"}
_GATHER_OPS = frozenset({"Gather", "GatherBlockQuantized", "GatherElements"})
_COMPARISON_OPS = frozenset("Equal Greater GreaterOrEqual Less LessOrEqual".split())
_VOCABULARY_ATTRIBUTES = frozenset(
    "cats_strings cats_int64s keys_strings keys_int64s pool_strings pool_int64s stopwords "
    "string_vocabulary int64_vocabulary".split()
)
# The inputs of EmbedLayerNormalization that hold ids, and those of their tables, by index.
_EMBEDDING_TABLE_INDICES = {0: 2, 1: 4}
_MAX_VISITED_VALUE_COUNT = 200
_MAX_VALUES_PER_CONSTANT = 1024


@dataclass
class InputSemantics:
    is_mask: bool = False
    # Whether the mask is true at padding positions, as PyTorch's key_padding_mask is.
    is_padding_mask: bool = False
    # The size of the smallest table that the input's values index.
    vocabulary_size: int | None = None
    # The constants that the model compares the input with, or looks it up among.
    compared_values: list[int | float | str] = field(default_factory=list)


def is_cache(model_input: ModelInput) -> bool:
    """Return whether `model_input` is a KV cache, or a flag that enables one."""
    name = model_input.name
    return bool(re.search("past|cache", name, re.IGNORECASE)) and "position" not in name


def infer_input_semantics(graph_input: ir.Value) -> InputSemantics:
    """Inspect the consumers of `graph_input`, following value-preserving operators."""
    name = (graph_input.name or "").lower()
    vocabulary_size = None
    compared_values = []
    pending = [graph_input]
    visited = {graph_input}
    while pending and len(visited) < _MAX_VISITED_VALUE_COUNT:
        for node, input_index in pending.pop().uses():
            table_size = _get_table_size(node, input_index)
            if table_size is not None:
                vocabulary_size = min(vocabulary_size or table_size, table_size)
            compared_values += _get_compared_values(node, input_index)
            is_data_input = input_index == 0 or node.op_type == "Concat"
            if node.op_type in _VALUE_PRESERVING_OPS and is_data_input:
                pending += [output for output in node.outputs if output not in visited]
                visited.update(node.outputs)
    return InputSemantics(
        is_mask="mask" in name,
        is_padding_mask="pad" in name and graph_input.dtype == ir.DataType.BOOL,
        vocabulary_size=vocabulary_size,
        compared_values=list(dict.fromkeys(compared_values)),
    )


def _get_table_size(node: ir.Node, input_index: int) -> int | None:
    """Return the static size of the table that input `input_index` of `node` indexes, if any."""
    size: object = None
    if node.op_type in _GATHER_OPS and input_index == 1:
        table = node.inputs[0]
        while producer := graph_utils.get_producer(table, "Cast", "DequantizeLinear", "Identity"):
            table = producer.inputs[0]
        dims = get_dims(table)
        axis = graph_utils.get_attribute(node, "axis", 0)
        if dims and -len(dims) <= axis < len(dims):
            size = dims[axis]
    elif node.op_type == "OneHot" and input_index == 0:
        if depth := get_scalar(node.inputs[1]):
            size = int(depth)
    elif node.op_type == "EmbedLayerNormalization" and input_index in _EMBEDDING_TABLE_INDICES:
        table = graph_utils.get_input(node, _EMBEDDING_TABLE_INDICES[input_index])
        if dims := get_dims(table):
            size = dims[0]
    return size if isinstance(size, int) else None


def _get_compared_values(node: ir.Node, input_index: int) -> list[int | float | str]:
    values: list[object] = []
    if node.op_type in _COMPARISON_OPS:
        constant = get_constant(node.inputs[1 - input_index])
        if constant is not None:
            values = np.ravel(constant)[:_MAX_VALUES_PER_CONSTANT].tolist()
    for name in sorted(_VOCABULARY_ATTRIBUTES.intersection(node.attributes)):
        values += graph_utils.get_attribute(node, name)[:_MAX_VALUES_PER_CONSTANT]
    decoded_values = (
        value.decode(errors="replace") if isinstance(value, bytes) else value for value in values
    )
    return [value for value in decoded_values if isinstance(value, int | float | str)]
