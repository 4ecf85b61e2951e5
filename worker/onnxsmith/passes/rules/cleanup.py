"""Eliminate dead code, common subexpressions and duplicate initializers."""

from collections.abc import Hashable

import numpy as np
import onnx_ir as ir

from onnxsmith.graph.constants import get_constant, get_constant_bytes, is_constant
from onnxsmith.graph.graph_utils import (
    get_inputs,
    get_outputs,
    has_uses,
    is_pure,
    serialize_attributes,
)
from onnxsmith.graph.op_types import QDQ_OPS
from onnxsmith.passes.rewrite_context import RewriteContext
from onnxsmith.passes.rule import Exactness, Phase, register_rule

_MAX_SMALL_CONSTANT_BYTES = 128
# The number of elements from each end of a large constant that enter its fingerprint.
_FINGERPRINT_ELEMENT_COUNT = 64


@register_rule("dead_code", Phase.CANONICALIZE, exactness=Exactness.EXACT)
def eliminate_dead_node(node: ir.Node, context: RewriteContext) -> None:
    """Remove nodes that no graph output depends on."""
    if not any(map(has_uses, node.outputs)):
        context.reason = "its outputs are unused"


@register_rule("common_subexpressions", Phase.CANONICALIZE, exactness=Exactness.EXACT)
def eliminate_common_subexpressions(node: ir.Node, context: RewriteContext) -> None:
    """Merge nodes that have the same operator, attributes and inputs.

    Small constant inputs are compared by value, all other inputs by identity.
    """
    # Runtimes expect a separate DequantizeLinear before each quantized operator.
    if not is_pure(node) or node.op_type in QDQ_OPS:
        return
    # Most nodes are the only consumer of their input with their op_type, and need no signature.
    cache = context.pass_cache
    source = next((value for value in get_inputs(node) if not is_constant(value)), None)
    first_consumer = cache.setdefault(("first_consumer", node.graph, node.op_type, source), node)
    if first_consumer is node:
        return
    if first_consumer.graph is not None and context.is_first_visit("signature", first_consumer):
        cache.setdefault(_compute_signature(first_consumer), first_consumer)
    signature = _compute_signature(node)
    original = cache.setdefault(signature, node)
    # A rewrite may have removed the cached node or changed its inputs.
    if (
        original is node
        or original.graph is not node.graph
        or _compute_signature(original) != signature
    ):
        cache[signature] = node
        return
    for output, replacement in zip(get_outputs(node), get_outputs(original), strict=True):
        context.replace_value(output, replacement, f"it duplicates '{original.name}'")


def _compute_signature(node: ir.Node) -> Hashable:
    inputs = tuple(
        _compute_fingerprint(value) if is_constant(value) and _is_small(value) else value
        for value in get_inputs(node)
    )
    presence_mask = tuple(
        value is not None and value.name != "" for value in (*node.inputs, *node.outputs)
    )
    attributes = serialize_attributes(node)
    return node.graph, node.op_type, inputs, len(node.inputs), presence_mask, attributes


def _is_small(constant: ir.Value) -> bool:
    return get_constant_bytes(constant) <= _MAX_SMALL_CONSTANT_BYTES


def _compute_fingerprint(constant: ir.Value) -> Hashable:
    """Return a key from all elements of a small `constant`, or from both ends of a large one."""
    array = get_constant(constant)
    assert array is not None
    elements = array.reshape(-1)
    if not _is_small(constant):
        head = elements[:_FINGERPRINT_ELEMENT_COUNT]
        tail = elements[-_FINGERPRINT_ELEMENT_COUNT:]
        elements = np.concatenate([head, tail])
    content = tuple(elements) if array.dtype.kind in "OS" else elements.tobytes()
    return array.dtype, array.shape, content


@register_rule("duplicate_weights", Phase.FOLD, exactness=Exactness.EXACT)
def deduplicate_weights(node: ir.Node, context: RewriteContext) -> None:
    """Store byte-identical initializers once."""
    for weight in dict.fromkeys(filter(is_constant, get_inputs(node))):
        if not context.is_first_visit("weight", weight) or _is_small(weight):
            continue
        if weight.is_graph_output() or weight.dtype == ir.DataType.STRING:
            continue
        candidates = context.pass_cache.setdefault((weight.graph, _compute_fingerprint(weight)), [])
        if weight in candidates:
            continue
        for candidate in candidates:
            if candidate.is_initializer() and _have_equal_bytes(weight, candidate):
                reason = f"'{weight.name}' duplicates '{candidate.name}'"
                context.replace_value(weight, candidate, reason)
                break
        else:
            candidates.append(weight)


def _have_equal_bytes(first: ir.Value, second: ir.Value) -> bool:
    first_bytes = np.ascontiguousarray(get_constant(first)).view(np.uint8)
    second_bytes = np.ascontiguousarray(get_constant(second)).view(np.uint8)
    return np.array_equal(first_bytes, second_bytes)
