"""Arithmetic on dimensions and indices: folded if they are static, emitted as nodes otherwise."""

import numpy as np
import onnx_ir as ir

from onnxsmith.graph.builder import GraphBuilder, make_int64_array
from onnxsmith.graph.symbolic_dims import get_dims

_NUMPY_FUNCTIONS = {"Add": np.add, "Div": np.floor_divide, "Mod": np.mod, "Mul": np.multiply}


class Indices:
    """A tensor of non-negative int64 values.

    Attributes:
        operand: An array if the values are static, and otherwise the value that computes them.
    """

    def __init__(self, builder: GraphBuilder, data: int | np.ndarray | ir.Value) -> None:
        self._builder = builder
        self.operand = data if isinstance(data, ir.Value) else np.asarray(data, np.int64)

    @classmethod
    def from_axis_size(cls, builder: GraphBuilder, value: ir.Value, axis: int) -> Indices:
        """Return the size of `value` along `axis`, as a scalar."""
        dims = get_dims(value)
        size = dims[axis] if dims else None
        if isinstance(size, int):
            return cls(builder, size)
        shape = builder.add_op("Shape", value)
        return cls(builder, builder.add_op("Gather", shape, np.array(axis, np.int64)))

    @classmethod
    def concat_scalars(
        cls, builder: GraphBuilder, *scalars: Indices | int
    ) -> np.ndarray | ir.Value:
        """Concatenate `scalars` into a vector, such as the target shape of a Reshape."""
        elements = [item if isinstance(item, Indices) else cls(builder, item) for item in scalars]
        static_values = [item.static_value for item in elements if item.static_value is not None]
        if len(static_values) == len(elements):
            return make_int64_array(*static_values)
        vectors = [element._append_axis().operand for element in elements]
        return builder.add_op("Concat", *vectors, axis=0)

    @property
    def static_value(self) -> int | None:
        """The value of a scalar, or None if it is only known at run time."""
        return None if isinstance(self.operand, ir.Value) else int(self.operand.item())

    def create_range(self) -> Indices:
        """Return the integers from 0 up to, but excluding, this scalar."""
        if self.static_value is not None:
            return Indices(self._builder, np.arange(self.static_value))
        start = np.array(0, np.int64)
        step = np.array(1, np.int64)
        return Indices(self._builder, self._builder.add_op("Range", start, self.operand, step))

    def add_outer(self, right: Indices) -> Indices:
        """Return the outer sum with `right`, as `np.add.outer` does."""
        left = self
        for _ in range(right._rank):
            left = left._append_axis()
        return left + right

    def __add__(self, right: Indices | int) -> Indices:
        return self._apply_binary_op("Add", right)

    def __mul__(self, right: Indices | int) -> Indices:
        return self._apply_binary_op("Mul", right)

    def __floordiv__(self, right: Indices | int) -> Indices:
        return self._apply_binary_op("Div", right)

    def __mod__(self, right: Indices | int) -> Indices:
        return self._apply_binary_op("Mod", right)

    @property
    def _rank(self) -> int:
        if isinstance(self.operand, ir.Value):
            return len(get_dims(self.operand) or ())
        return self.operand.ndim

    def _append_axis(self) -> Indices:
        if isinstance(self.operand, np.ndarray):
            return Indices(self._builder, self.operand[..., None])
        unsqueezed = self._builder.add_axes_op("Unsqueeze", self.operand, [self._rank])
        return Indices(self._builder, unsqueezed)

    def _apply_binary_op(self, op_type: str, right: Indices | int) -> Indices:
        left_operand = self.operand
        right_operand = right.operand if isinstance(right, Indices) else np.array(right, np.int64)
        if isinstance(left_operand, np.ndarray) and isinstance(right_operand, np.ndarray):
            return Indices(self._builder, _NUMPY_FUNCTIONS[op_type](left_operand, right_operand))
        return Indices(self._builder, self._builder.add_op(op_type, left_operand, right_operand))
