"""Named sets of operator types, and predicates for quantized operators."""

import onnx_ir as ir

from onnxsmith.graph import graph_utils

BROADCASTING_OPS = frozenset(
    "Add And Div Equal Greater GreaterOrEqual Less LessOrEqual Max Mean Min Mod Mul Or "
    "Pow PRelu Sub Sum Where Xor".split()
)
# Each output element depends only on the input elements at the same index.
ELEMENTWISE_OPS = BROADCASTING_OPS | frozenset(
    "Abs Cast Ceil Celu Clip Cos Elu Erf Exp Floor Gelu HardSigmoid HardSwish Identity IsInf IsNaN "
    "LeakyRelu Log Mish Neg Not Reciprocal Relu Round Selu Sigmoid Sign Sin Softplus Softsign "
    "Sqrt Swish Tanh".split()
)
REDUCTION_OPS = frozenset(
    f"Reduce{name}" for name in "L1 L2 LogSum LogSumExp Max Mean Min Prod Sum SumSquare".split()
)

# Data movement, from the narrowest set to the widest. Each set includes the one above it.
# The elements and their order are unchanged.
RESHAPE_OPS = frozenset({"Flatten", "Reshape", "Squeeze", "Unsqueeze"})
# The elements are unchanged, but their order may differ.
LAYOUT_OPS = RESHAPE_OPS | {"Transpose"}
# Each output element is a copy of an element of the first input.
UNARY_MOVEMENT_OPS = LAYOUT_OPS | {"Expand", "Gather", "Identity", "Slice", "Tile"}
# Each output element is a copy of an element of some input.
DATA_MOVEMENT_OPS = UNARY_MOVEMENT_OPS | {"Concat", "Split"}

QDQ_OPS = frozenset({"QuantizeLinear", "DequantizeLinear"})
# Substrings of operator types, so that they also match contrib operators and fused kernels.
_INTEGER_KERNEL_MARKERS = ("DynamicQuantize", "Integer", "QAttention", "QGemm", "QLinear")
_QUANTIZED_OP_MARKERS = (*_INTEGER_KERNEL_MARKERS, "Quantize", "Dequantize", "NBits")


def is_integer_kernel(op_type: str) -> bool:
    """Return whether an operator, or a kernel that the runtime fused, computes in integers."""
    return any(marker in op_type for marker in _INTEGER_KERNEL_MARKERS)


def is_quantized_op(op_type: str) -> bool:
    """Return whether an operator consumes or produces quantized tensors."""
    return any(marker in op_type for marker in _QUANTIZED_OP_MARKERS)


def is_quantized(model: ir.Model) -> bool:
    """Return whether `model` or one of its subgraphs has a quantized operator."""
    op_types = {node.op_type for node in graph_utils.iter_nodes(model.graph)}
    return any(map(is_quantized_op, op_types))
