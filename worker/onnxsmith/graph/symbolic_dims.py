"""Symbolic dimensions, and access to the inferred shape and elements of each value.

A symbol represents one non-negative size. Two dimensions that compare equal are equal in every
run; two that do not may still be equal.
"""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from hashlib import blake2b

import onnx_ir as ir

from onnxsmith.graph.constants import get_constant, get_tensor_shape, is_constant
from onnxsmith.graph.metadata import MetadataKey

# The elements of longer integer vectors are not propagated.
MAX_TRACKED_ELEMENTS = 16
_PATTERN_SEPARATOR = "\0"
_ALL_PATTERNS_MASK = -1


@dataclass(frozen=True)
class SymbolicDim:
    """A positive factor times a product of symbols."""

    symbols: tuple[str, ...]
    factor: int = 1
    # Set if this is min(n, unclamped) for a constant n > 1, as for a slice of a position table.
    unclamped: SymbolicDim | None = None


type Dim = int | SymbolicDim
type Dims = tuple[Dim, ...]
# The elements of an integer scalar or vector, with None for each unknown one.
type SymbolicValues = tuple[Dim | None, ...]

DIMS = MetadataKey[Dims | None]("dims")
SYMBOLIC_VALUES = MetadataKey[SymbolicValues]("symbolic_values")


def create_symbol(name: str) -> SymbolicDim:
    return SymbolicDim((name,))


def create_broadcast_symbol(name: str, pattern_mask: int) -> SymbolicDim:
    """Return a dimension that is 1 in the input patterns of `pattern_mask`, and else `name`."""
    return create_symbol(f"{name}{_PATTERN_SEPARATOR}{pattern_mask}" if pattern_mask else name)


def multiply_dims(dims: Iterable[Dim]) -> Dim:
    factor = 1
    symbols: list[str] = []
    for dim in dims:
        if isinstance(dim, int):
            factor *= dim
        else:
            factor *= dim.factor
            symbols += dim.symbols
    return SymbolicDim(tuple(sorted(symbols)), factor) if symbols and factor else factor


def sum_dims(dims: Sequence[Dim]) -> Dim:
    """Return the sum of `dims`.

    A symbolic sum is a new symbol named by a hash of its terms, so that equal sums compare equal.
    """
    constant_term = sum(dim for dim in dims if isinstance(dim, int))
    symbolic_terms = [dim for dim in dims if isinstance(dim, SymbolicDim)]
    if not symbolic_terms:
        return constant_term
    if len(symbolic_terms) == 1 and constant_term == 0:
        return symbolic_terms[0]
    expression = " + ".join([*sorted(map(repr, symbolic_terms)), str(constant_term)])
    return create_symbol(f"sum {blake2b(expression.encode(), digest_size=16).hexdigest()}")


def divide_dims(dividend: Dim, divisor: Dim) -> Dim | None:
    """Return the quotient, or None unless the division provably has no remainder."""
    if isinstance(dividend, int):
        dividend = SymbolicDim((), dividend)
    if isinstance(divisor, int):
        divisor = SymbolicDim((), divisor)
    if divisor.factor <= 0 or dividend.factor % divisor.factor:
        return None
    exponents = Counter(dividend.symbols)
    exponents.subtract(divisor.symbols)
    if min(exponents.values(), default=0) < 0:
        return None
    factor = dividend.factor // divisor.factor
    return multiply_dims([factor, *map(create_symbol, exponents.elements())])


def broadcast_dims(shapes: Sequence[Dims]) -> tuple[Dim | None, ...]:
    """Return the broadcast of `shapes`, with None for each dimension that is not provable."""
    if len(shapes) == 2 and (shapes[0] == shapes[1] or not shapes[1]):
        return shapes[0]
    rank = max(map(len, shapes))
    padded_shapes = [(1,) * (rank - len(shape)) + shape for shape in shapes]
    result = []
    for axis_dims in zip(*padded_shapes, strict=True):
        result.append(_broadcast_axis({dim for dim in axis_dims if dim != 1}))
    return tuple(result)


def _broadcast_axis(dims: set[Dim]) -> Dim | None:
    """Broadcast the distinct dimensions of one axis. `dims` does not contain 1."""
    for dim in dims:
        if isinstance(dim, int):
            return dim
    if len(dims) < 2:
        return next(iter(dims), 1)
    clamped_dims = {
        dim: dim.unclamped for dim in dims if isinstance(dim, SymbolicDim) and dim.unclamped
    }
    plain_dims = dims - clamped_dims.keys()
    if len(plain_dims) == 1:
        result: Dim | None = next(iter(plain_dims))
    else:
        result = _merge_broadcast_symbols(plain_dims)
    if result is None:
        return None
    # min(n, d) broadcasts with d only where the two are equal, so it adds no information.
    for unclamped in clamped_dims.values():
        if unclamped not in dims and _merge_broadcast_symbols([result, unclamped]) != result:
            return None
    return result


def _merge_broadcast_symbols(dims: Iterable[Dim]) -> Dim | None:
    """Broadcast symbols that share one name. The result is 1 only where all of them are."""
    names = set()
    pattern_mask = _ALL_PATTERNS_MASK
    for dim in dims:
        if isinstance(dim, int) or dim.unclamped or dim.factor != 1 or len(dim.symbols) != 1:
            return None
        name, _, mask_text = dim.symbols[0].partition(_PATTERN_SEPARATOR)
        names.add(name)
        pattern_mask &= int(mask_text) if mask_text.isdecimal() else 0
    return create_broadcast_symbol(names.pop(), pattern_mask) if len(names) == 1 else None


def get_dims(value: ir.Value | None) -> Dims | None:
    """Return the inferred shape of `value`, or None if its rank is unknown."""
    if value is None:
        return None
    if value.const_value is not None and not value.is_graph_input():
        return get_tensor_shape(value.const_value)
    # Equivalent to `DIMS.get(value)`, inlined because every rule calls this for every node.
    dims: Dims | None = value.meta.data.get(DIMS.name)
    return dims


def get_rank(value: ir.Value | None) -> int | None:
    dims = get_dims(value)
    return None if dims is None else len(dims)


def set_dims(value: ir.Value, dims: Iterable[Dim | None]) -> None:
    """Store the inferred shape of `value`. Each None becomes a new symbol."""
    named_dims = [
        create_symbol(f"{value.name}[{axis}]") if dim is None else dim
        for axis, dim in enumerate(dims)
    ]
    DIMS.set(value, tuple(named_dims))


def get_symbolic_values(value: ir.Value | None) -> SymbolicValues | None:
    """Return the known elements of an integer scalar or short vector, such as a shape."""
    if value is None:
        return None
    if not is_constant(value):
        return SYMBOLIC_VALUES.get(value)
    assert value.const_value is not None
    shape = get_tensor_shape(value.const_value)
    if len(shape) > 1 or math.prod(shape) > MAX_TRACKED_ELEMENTS:
        return None
    array = get_constant(value)
    if array is None or array.dtype.kind not in "ib":
        return None
    return tuple(map(int, array.ravel().tolist()))
