"""A target for any ONNX runtime, which supports only standard operators."""

import onnx_ir as ir

from onnxsmith.graph import graph_utils
from onnxsmith.targets.base import FallbackReason, FallbackReasons, Target

_STANDARD_DOMAINS = ("", "ai.onnx.ml")
_NONSTANDARD_OPERATOR = FallbackReason(
    "it is not a standard operator", "Export the model with standard operators only."
)


def _find_unsupported_nodes(model: ir.Model) -> FallbackReasons:
    nodes = graph_utils.iter_nodes(model.graph)
    return {node: _NONSTANDARD_OPERATOR for node in nodes if node.domain not in _STANDARD_DOMAINS}


PORTABLE = Target(
    name="portable",
    find_unsupported_nodes=_find_unsupported_nodes,
    has_fast_fp16=True,
    accumulates_in_fp16=True,
    supports_int4=True,
)
