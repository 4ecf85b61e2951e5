"""The whole-model pass that converts a model to an opset for which the target has kernels."""

import logging

from onnxsmith.graph import graph_utils
from onnxsmith.model.opsets import convert_opset
from onnxsmith.passes.base import ModelPass, Phase
from onnxsmith.passes.driver import TrackedModel
from onnxsmith.targets import Target
from onnxsmith.targets.placement import predict_fallbacks

logger = logging.getLogger(__name__)

# Before this opset, the bounds of a Clip are attributes.
_CLIP_BOUND_INPUTS_OPSET = 11

fit_opset = ModelPass(
    id="fit_opset",
    summary="Convert the model to the nearest opset that the target supports, where necessary.",
    phase=Phase.FUSE,
)


def convert_to_supported_opset(tracked_model: TrackedModel, target: Target) -> TrackedModel:
    """Return a converted copy, or `tracked_model` itself if conversion fails or has no benefit."""
    model = tracked_model.model
    current_opset = graph_utils.get_opset(model)
    supported_opset = min(max(current_opset, target.min_opset), target.max_opset)
    if not current_opset or supported_opset == current_opset:
        return tracked_model
    converted_model = convert_opset(model, supported_opset)
    if converted_model is None:
        logger.info("Keeping opset %d: conversion to %d failed", current_opset, supported_opset)
        return tracked_model

    nodes = graph_utils.iter_nodes(converted_model.graph)
    if current_opset < _CLIP_BOUND_INPUTS_OPSET and any(node.op_type == "Clip" for node in nodes):
        reason = (
            f"at opset {current_opset} the bounds of a Clip are attributes, "
            "which the target may ignore"
        )
    elif len(predict_fallbacks(converted_model, target)) < len(predict_fallbacks(model, target)):
        reason = f"at opset {current_opset} the target does not support some of the nodes"
    else:
        logger.debug("Keeping opset %d: %d avoids no fallback", current_opset, supported_opset)
        return tracked_model
    return tracked_model.track_pass_result(fit_opset, converted_model, reason)
