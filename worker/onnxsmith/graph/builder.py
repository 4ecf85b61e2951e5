"""Creation of nodes and constants in the form that the model's opset requires."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxsmith.graph import graph_utils, shape_inference
from onnxsmith.graph.graph_utils import NameGenerator

# A node input. An array becomes a constant, and None omits an optional input.
type Operand = ir.Value | np.ndarray | None

# The opsets at which attributes became inputs.
_SLICE_INPUTS_OPSET = 10
_CLIP_INPUTS_OPSET = 11
_SPLIT_INPUT_OPSET = 13
_AXES_INPUT_OPSETS = {"ReduceSum": 13, "Squeeze": 13, "Unsqueeze": 13}
_DEFAULT_AXES_INPUT_OPSET = 18


def make_int64_array(*values: int) -> np.ndarray:
    return np.array(values, np.int64)


class GraphBuilder:
    """Creates nodes and constants, which are pending until `insert_nodes` adds them to a graph.

    Attributes:
        name_prefix: The start of every generated name.
        nodes: The pending nodes, in topological order.
        constants: The pending constants.
    """

    def __init__(self, model: ir.Model, name_generator: NameGenerator, name_prefix: str) -> None:
        self.model = model
        self.name_generator = name_generator
        self.name_prefix = name_prefix
        self.opset = graph_utils.get_opset(model)
        self.nodes: list[ir.Node] = []
        self.constants: list[ir.Value] = []

    def add_constant(
        self, data: np.ndarray | np.generic | ir.TensorProtocol, name: str = ""
    ) -> ir.Value:
        """Create a constant. `name` gets a suffix if it is already in use."""
        tensor = _create_tensor(data) if isinstance(data, np.ndarray | np.generic) else data
        name = self.name_generator.create_name(name or f"{self.name_prefix}/constant")
        value = ir.Value(name=name, const_value=tensor, type=ir.TensorType(tensor.dtype))
        self.constants.append(value)
        return value

    def add_node(
        self, op_name: str, *inputs: Operand, output_count: int = 1, **attributes: Any
    ) -> ir.Node:
        """Create a node and infer its output types and shapes.

        `op_name` is `op_type` or `domain.op_type`. Attributes that are None are omitted.
        """
        domain, _, op_type = op_name.rpartition(".")
        input_values = [
            self.add_constant(operand) if isinstance(operand, np.ndarray | np.generic) else operand
            for operand in inputs
        ]
        while input_values and input_values[-1] is None:
            input_values.pop()
        attributes = {name: value for name, value in attributes.items() if value is not None}
        node = ir.Node(
            domain,
            op_type,
            input_values,
            ir.convenience.convert_attributes(attributes),
            num_outputs=output_count,
            name=self.name_generator.create_name(f"{self.name_prefix}/{op_type}"),
        )
        for output in node.outputs:
            output.name = self.name_generator.create_name(f"{node.name}_output")
        self.nodes.append(node)
        shape_inference.infer_node(node, {domain: 1} | self.model.opset_imports)
        return node

    def add_op(self, op_name: str, *inputs: Operand, **attributes: Any) -> ir.Value:
        """Create a node as `add_node` does, and return its first output."""
        return self.add_node(op_name, *inputs, **attributes).outputs[0]

    def clone_op(self, node: ir.Node, *inputs: Operand, **attributes: Any) -> ir.Value:
        """Apply the operator of `node` to `inputs`.

        `attributes` override those of `node`, and None removes one.
        """
        merged_attributes = {**node.attributes, **attributes}
        return self.add_op(graph_utils.get_op_name(node), *inputs, **merged_attributes)

    def add_cast(self, value: ir.Value, dtype: ir.DataType) -> ir.Value:
        return self.add_op("Cast", value, to=int(dtype))

    def add_reshape(self, value: ir.Value, *shape: int) -> ir.Value:
        return self.add_op("Reshape", value, make_int64_array(*shape))

    def add_transpose(self, value: ir.Value, permutation: Iterable[int]) -> ir.Value:
        """Transpose `value`, or return it unchanged if `permutation` is the identity."""
        perm = [int(axis) for axis in permutation]
        return value if perm == sorted(perm) else self.add_op("Transpose", value, perm=perm)

    def add_axes_op(
        self, op_type: str, value: ir.Value, axes: Sequence[int], **attributes: Any
    ) -> ir.Value:
        """Create a reduction, Squeeze or Unsqueeze, with `axes` as an input or an attribute."""
        if self.opset >= _AXES_INPUT_OPSETS.get(op_type, _DEFAULT_AXES_INPUT_OPSET):
            return self.add_op(op_type, value, make_int64_array(*axes), **attributes)
        return self.add_op(op_type, value, axes=list(axes), **attributes)

    def add_slice(self, value: ir.Value, windows: dict[int, slice]) -> ir.Value:
        """Slice `value`. `windows` maps each axis to an explicit start, stop and step."""
        starts = [window.start for window in windows.values()]
        ends = [window.stop for window in windows.values()]
        steps = [window.step for window in windows.values()]
        if self.opset < _SLICE_INPUTS_OPSET:
            return self.add_op("Slice", value, starts=starts, ends=ends, axes=list(windows))
        return self.add_op(
            "Slice",
            value,
            make_int64_array(*starts),
            make_int64_array(*ends),
            make_int64_array(*windows),
            None if set(steps) == {1} else make_int64_array(*steps),
        )

    def add_split(self, value: ir.Value, sizes: Sequence[int], axis: int) -> Sequence[ir.Value]:
        if self.opset >= _SPLIT_INPUT_OPSET:
            split = make_int64_array(*sizes)
            node = self.add_node("Split", value, split, output_count=len(sizes), axis=axis)
        else:
            node = self.add_node(
                "Split", value, output_count=len(sizes), axis=axis, split=list(sizes)
            )
        return node.outputs

    def add_clip(self, value: ir.Value, low: float, high: float) -> ir.Value:
        """Clamp `value` to [`low`, `high`]. An infinite bound is omitted."""
        assert value.dtype is not None
        bounds = [float(bound) if np.isfinite(bound) else None for bound in (low, high)]
        if self.opset < _CLIP_INPUTS_OPSET:
            return self.add_op("Clip", value, min=bounds[0], max=bounds[1])
        dtype = value.dtype.numpy()
        operands = [None if bound is None else np.array(bound, dtype) for bound in bounds]
        return self.add_op("Clip", value, *operands)

    def insert_nodes(self, graph: ir.Graph, before: ir.Node | None = None) -> None:
        """Move the pending nodes and constants into `graph`, before `before` or at the end."""
        for value in self.constants:
            graph.register_initializer(value)
        for node in self.nodes:
            self.model.opset_imports.setdefault(node.domain, 1)
        if before is None:
            graph.extend(self.nodes)
        else:
            graph.insert_before(before, self.nodes)
        self.nodes = []
        self.constants = []


def _create_tensor(data: np.ndarray | np.generic) -> ir.TensorProtocol:
    array = np.asarray(data, order="C")
    if array.dtype.kind in "OSU":
        encoded = [item if isinstance(item, bytes) else item.encode() for item in array.flat]
        return ir.StringTensor(encoded, shape=ir.Shape(array.shape))
    return ir.Tensor(array)
