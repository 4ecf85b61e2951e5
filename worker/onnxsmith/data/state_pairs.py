"""Matches state inputs (RNN state, streaming buffers, KV caches) to their updated outputs."""

import re
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxsmith.data.coercion import accepts_shape
from onnxsmith.graph import graph_utils
from onnxsmith.graph.constants import is_constant
from onnxsmith.model.interface import ModelInput

_DIRECTION_WORDS = frozenset(
    "in init initial input key_values last new next old out output past present prev previous "
    "updated".split()
)
# The state inputs of RNN, GRU and LSTM, and the outputs that update them, by index.
_RECURRENT_OUTPUT_INDEX = {5: 1, 6: 2}
_RECURRENT_OPS = ("GRU", "LSTM", "RNN")
# These do not copy the values of an input to an output.
_BARRIER_OPS = ("If", "Shape", "Size")
# An integer state is a counter. A distant integer output is a prediction that has the same shape.
_MAX_COUNTER_DISTANCE = 4


class _CandidatePair(NamedTuple):
    # 0 if the names match.
    distance: int
    input_index: int
    output_index: int


def match_state_outputs(
    graph: ir.Graph, candidates: Sequence[ModelInput], outputs: Mapping[int, np.ndarray]
) -> dict[str, int]:
    """Map input names to output indices. `outputs` holds the tensors of one run, by index.

    A pair needs the same type and a compatible shape. Pairs are ranked by equal names, then by
    distance in the graph, then by declaration order.
    """
    graph_inputs = {value.name: value for value in graph.inputs}
    branch_outputs = _map_branch_outputs(graph)
    pairs = []
    for input_index, model_input in enumerate(candidates):
        compatible_indices = [
            index
            for index, array in outputs.items()
            if array.dtype == model_input.dtype and accepts_shape(model_input, array.shape)
        ]
        if not compatible_indices:
            continue
        base_words = _get_base_words(model_input.name)
        same_name_indices = [
            index
            for index in compatible_indices
            if base_words and _get_base_words(graph.outputs[index].name or "") == base_words
        ]
        if len(same_name_indices) == 1:
            pairs.append(_CandidatePair(0, input_index, same_name_indices[0]))
            continue
        distances = _measure_distances(graph_inputs[model_input.name], branch_outputs)
        for index in compatible_indices:
            distance = distances.get(graph.outputs[index])
            if distance and (model_input.dtype.kind == "f" or distance <= _MAX_COUNTER_DISTANCE):
                pairs.append(_CandidatePair(distance, input_index, index))
    output_indices: dict[str, int] = {}
    for pair in sorted(pairs):
        if pair.output_index not in output_indices.values():
            output_indices.setdefault(candidates[pair.input_index].name, pair.output_index)
    return output_indices


def _get_base_words(name: str) -> list[str]:
    """Return the words of `name` that an input and its update share: ['h'] for 'h_in'."""
    words = re.findall(r"key_values|[a-z]+|\d+", name.lower())
    return [word for word in words if word not in _DIRECTION_WORDS]


def _measure_distances(
    start: ir.Value, branch_outputs: Mapping[ir.Value, ir.Value]
) -> dict[ir.Value, int]:
    """Search breadth-first in both directions: a buffer's update need not use the old buffer."""
    distances = {start: 0}
    queue = deque([start])
    while queue:
        value = queue.popleft()
        for neighbor in (*_iter_neighbors(value), branch_outputs.get(value, value)):
            if neighbor not in distances and not is_constant(neighbor):
                distances[neighbor] = distances[value] + 1
                queue.append(neighbor)
    return distances


def _iter_neighbors(value: ir.Value) -> Iterator[ir.Value]:
    for node, input_index in value.uses():
        if node.op_type in _RECURRENT_OPS and input_index in _RECURRENT_OUTPUT_INDEX:
            output_index = _RECURRENT_OUTPUT_INDEX[input_index]
            if output_index < len(node.outputs):
                yield node.outputs[output_index]
        elif node.op_type not in _BARRIER_OPS:
            yield from node.outputs
            if node.op_type == "Concat":
                yield from graph_utils.get_inputs(node)
    producer = value.producer()
    if producer and producer.op_type not in _BARRIER_OPS:
        yield from graph_utils.get_inputs(producer)


def _map_branch_outputs(graph: ir.Graph) -> dict[ir.Value, ir.Value]:
    """Map each output of an If branch to the corresponding output of the If node."""
    return {
        branch_output: node_output
        for node in graph_utils.iter_nodes(graph)
        if node.op_type == "If"
        for _, branch in graph_utils.get_subgraphs(node)
        for branch_output, node_output in zip(branch.outputs, node.outputs, strict=False)
    }
