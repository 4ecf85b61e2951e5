"""Finds the nodes and constants that would overflow or underflow in FP16."""

import math
from collections.abc import Iterable, Iterator, Mapping
from enum import Enum, StrEnum, auto

import numpy as np
import onnx_ir as ir

from onnxsmith.graph import graph_utils
from onnxsmith.graph.builder import GraphBuilder
from onnxsmith.graph.constants import get_constant, is_constant
from onnxsmith.graph.graph_utils import FLOAT
from onnxsmith.graph.linear import match_linear
from onnxsmith.graph.op_types import UNARY_MOVEMENT_OPS
from onnxsmith.graph.symbolic_dims import divide_dims, get_dims, multiply_dims
from onnxsmith.model.instrumentation import InstrumentedModel
from onnxsmith.numerics.formats import FP16, FloatFormat
from onnxsmith.numerics.fp16_support import find_fp16_inputs
from onnxsmith.numerics.unobserved_ranges import find_length_dependent_values
from onnxsmith.runtimes.base import Feed
from onnxsmith.targets import Target

# Allows inputs of twice the samples' magnitude, even in a sum of squares.
_HEADROOM_FACTOR = 4
# Additional headroom for a tensor that grows with the sequence length.
_LENGTH_FACTOR = 100
# Below this, most of a tensor is subnormal, which some processors flush to zero.
MIN_ABS_MAX = 16 * FP16.min_normal
# A longer sum of equal terms stops growing in an FP16 accumulator.
MAX_REDUCTION_LENGTH = FP16.max_exact_integer
_MAX_SUBNORMAL_ENERGY_FRACTION = 1e-4
_MIN_EPSILON = 16 * FP16.min_subnormal
_DEFAULT_EPSILON = 1e-5
_CHUNK_SIZE = 1 << 22
_MAX_SQUARE_SEARCH_DEPTH = 3

_COPYING_OPS = UNARY_MOVEMENT_OPS | {"Cast", "Concat", "Trilu"}
_OVERFLOW_PROPAGATING_OPS = _COPYING_OPS | frozenset(
    "Add ConstantOfShape Max Min Mul Neg Sub Where".split()
)
_UNDERFLOW_PROPAGATING_OPS = _COPYING_OPS | {"Pow", "Reciprocal", "Sqrt"}
_NORM_OPS = ("Mul", "Pow", "ReduceL2", "ReduceMean", "ReduceSum", "ReduceSumSquare", "Sqrt")
_COUNTING_OPS = frozenset("Ceil CumSum Floor Mod NonMaxSuppression Range Round".split())
_SUM_OPS = frozenset(
    "GlobalAveragePool ReduceL1 ReduceL2 ReduceMean ReduceSum ReduceSumSquare".split()
)
# As (op_type, input index). A single element that underflows there causes a division by zero.
_DIVISOR_INPUTS = (("Div", 1), ("BatchNormalization", 4))


class RangeViolation(Enum):
    OVERFLOW = auto()
    UNDERFLOW = auto()


class RangeExclusion(StrEnum):
    """A reason to keep a node in FP32. The value is the text of `Layer.reason`."""

    UNSUPPORTED_OP = "the operator does not support FP16 with these inputs"
    COUNTING_OP = (
        f"it counts or rounds, and FP16 integers are exact only up to {FP16.max_exact_integer:,}"
    )
    OVERFLOWING_CONSTANT = "it uses a constant that overflows FP16, such as a mask value"
    UNDERFLOWING_CONSTANT = "it uses a constant that underflows FP16, such as an epsilon"
    EPSILON_OPERAND = "its output is combined with an epsilon that underflows FP16"
    LONG_REDUCTION = f"the target would accumulate over {MAX_REDUCTION_LENGTH:,} terms in FP16"


def observe_abs_max(model: ir.Model, feeds: Iterable[Feed]) -> dict[str, float]:
    """Measure the maximum magnitude of each non-constant float32 tensor over `feeds`, by name."""
    return InstrumentedModel(model, build_abs_max_reducers).collect_maxima(feeds)


def build_abs_max_reducers(builder: GraphBuilder, graph: ir.Graph) -> dict[str, ir.Value]:
    """Add a scalar with the maximum magnitude of each float32 tensor of `graph`, by its name."""
    node_outputs = [value for node in graph for value in graph_utils.get_outputs(node)]
    reducers = {}
    for value in (*graph.inputs, *node_outputs):
        if value.type == FLOAT:
            magnitude = builder.add_op("Abs", value)
            reducers[value.name or ""] = builder.add_op("ReduceMax", magnitude, keepdims=0)
    return reducers


def find_range_violation(
    array: np.ndarray, float_format: FloatFormat, *, per_element: bool = False
) -> RangeViolation | None:
    """Check that `float_format` can represent `array`.

    Underflow means that a relevant fraction of the energy is subnormal or, with `per_element`,
    that any element is. NaN counts as overflow.
    """
    elements = array.reshape(-1)
    energy = 0.0
    subnormal_energy = 0.0
    for start in range(0, elements.size, _CHUNK_SIZE):
        magnitudes = np.abs(elements[start : start + _CHUNK_SIZE])
        if not magnitudes.max() <= float_format.max_value:
            return RangeViolation.OVERFLOW
        subnormals = magnitudes[magnitudes < float_format.min_normal]
        if per_element and subnormals.any():
            return RangeViolation.UNDERFLOW
        energy += float(magnitudes @ magnitudes)
        subnormal_energy += float(subnormals @ subnormals)
    if subnormal_energy > _MAX_SUBNORMAL_ENERGY_FRACTION * energy:
        return RangeViolation.UNDERFLOW
    return None


class RangeAnalysis:
    """Combines the observed magnitudes in `abs_maxima` with a static analysis of the constants."""

    def __init__(self, model: ir.Model, abs_maxima: Mapping[str, float], target: Target) -> None:
        self._abs_maxima = abs_maxima
        self._target = target
        self._opset = graph_utils.get_opset(model)
        self._constant_violations: dict[ir.Value, RangeViolation | None] = {}
        self._constant_exclusions: dict[ir.Node, RangeExclusion] = {}
        self._length_dependent_values = find_length_dependent_values(model.graph)
        self._propagate_constant_violations(model)

    def find_constant_violation(self, value: ir.Value) -> RangeViolation | None:
        if value not in self._constant_violations:
            array = get_constant(value)
            assert array is not None
            is_divisor = any(
                (node.op_type, index) in _DIVISOR_INPUTS for node, index in value.uses()
            )
            self._constant_violations[value] = find_range_violation(
                array, FP16, per_element=is_divisor or array.size == 1
            )
        return self._constant_violations[value]

    def get_abs_max(self, node: ir.Node) -> float | None:
        """Return the maximum observed magnitude among the inputs and outputs of `node`."""
        values = (*graph_utils.get_inputs(node), *graph_utils.get_outputs(node))
        names = self._abs_maxima.keys() & {value.name or "" for value in values}
        return max((self._abs_maxima[name] for name in names), default=None)

    def find_exclusion(self, node: ir.Node) -> str | None:
        """Return the reason why `node` must not compute in FP16, if there is one."""
        input_indices = find_fp16_inputs(node, self._opset)
        if input_indices is None:
            return RangeExclusion.UNSUPPORTED_OP
        if node.op_type in _COUNTING_OPS:
            return RangeExclusion.COUNTING_OP
        if node in self._constant_exclusions:
            return self._constant_exclusions[node]
        inputs = [node.inputs[index] for index in input_indices]
        for value in (*inputs, *graph_utils.get_outputs(node)):
            if value is None or value.type != FLOAT or is_constant(value):
                continue
            if exclusion := self._find_activation_exclusion(value):
                return exclusion
        if self._target.accumulates_in_fp16 and get_reduction_length(node) > MAX_REDUCTION_LENGTH:
            return RangeExclusion.LONG_REDUCTION
        return None

    def _find_activation_exclusion(self, value: ir.Value) -> str | None:
        name = value.name or ""
        abs_max = self._abs_maxima.get(name)
        if abs_max is None:
            return f"the range of '{name}' was not observed on any sample"
        bound = abs_max * _HEADROOM_FACTOR
        if bound > FP16.max_value:
            return (
                f"'{name}' reaches {abs_max:.3g}, which leaves too little headroom below "
                f"the FP16 maximum of {FP16.max_value:,.0f}"
            )
        if value in self._length_dependent_values and bound * _LENGTH_FACTOR > FP16.max_value:
            return f"'{name}' reaches {abs_max:.3g} and grows with the sequence length"
        if 0 < abs_max < MIN_ABS_MAX:
            return f"'{name}' stays below {abs_max:.2g}, where FP16 values are mostly subnormal"
        return None

    def _propagate_constant_violations(self, model: ir.Model) -> None:
        """Trace mask values and epsilons statically, since no sample may exercise them."""
        overflowing_values: set[ir.Value] = set()
        underflowing_values: set[ir.Value] = set()
        for node in graph_utils.iter_nodes(model.graph):
            inputs = graph_utils.get_inputs(node)
            violations = {
                self.find_constant_violation(value)
                for value in inputs
                if is_constant(value) and value.type == FLOAT
            }
            violations.add(_find_attribute_violation(node))
            has_epsilon = RangeViolation.UNDERFLOW in violations
            if RangeViolation.OVERFLOW in violations or overflowing_values.intersection(inputs):
                self._constant_exclusions[node] = RangeExclusion.OVERFLOWING_CONSTANT
                if node.op_type in _OVERFLOW_PROPAGATING_OPS:
                    overflowing_values.update(node.outputs)
            elif has_epsilon or underflowing_values.intersection(inputs):
                self._constant_exclusions[node] = RangeExclusion.UNDERFLOWING_CONSTANT
                is_zero_guard = has_epsilon and node.op_type in ("Add", "Clip", "Max")
                is_reciprocal = node.op_type == "Div" and is_constant(inputs[0])
                if is_zero_guard or is_reciprocal or node.op_type in _UNDERFLOW_PROPAGATING_OPS:
                    underflowing_values.update(node.outputs)
                if is_zero_guard:
                    for norm_node in _iter_norm_producers(node, _MAX_SQUARE_SEARCH_DEPTH):
                        self._constant_exclusions[norm_node] = RangeExclusion.EPSILON_OPERAND


def _find_attribute_violation(node: ir.Node) -> RangeViolation | None:
    if node.op_type == "ConstantOfShape":
        fill = graph_utils.get_attribute(node, "value")
        if fill is not None and fill.dtype == ir.DataType.FLOAT:
            return find_range_violation(fill.numpy(), FP16, per_element=True)
    # The runtime casts their epsilon to the input's type. LayerNormalization computes in FP32.
    elif node.op_type in ("BatchNormalization", "InstanceNormalization"):
        epsilon = graph_utils.get_attribute(node, "epsilon", _DEFAULT_EPSILON)
        if epsilon < _MIN_EPSILON:
            return RangeViolation.UNDERFLOW
    return None


def _iter_norm_producers(node: ir.Node, max_depth: int) -> Iterator[ir.Node]:
    """Yield the nodes that compute a variance or norm for `node`, back to the squaring."""
    if max_depth == 0:
        return
    for value in node.inputs:
        if producer := graph_utils.get_producer(value, *_NORM_OPS):
            yield producer
            if producer.op_type not in ("Mul", "Pow"):
                yield from _iter_norm_producers(producer, max_depth - 1)


def get_reduction_length(node: ir.Node) -> float:
    """Return the number of addends per output element, or infinity if it is not static."""
    if layer := match_linear(node):
        return float(np.prod(layer.weight_shape)) / layer.output_channel_count
    input_dims = get_dims(node.inputs[0])
    output_dims = get_dims(node.outputs[0])
    if node.op_type == "MatMul":
        length = input_dims[-1] if input_dims else None
    elif node.op_type not in _SUM_OPS:
        return 1
    elif input_dims and output_dims is not None:
        length = divide_dims(multiply_dims(input_dims), multiply_dims(output_dims))
    else:
        length = None
    return length if isinstance(length, int) else math.inf
