"""The whole-model pass that raises the opset."""

from onnxsmith.graph import graph_utils
from onnxsmith.model.opsets import convert_opset
from onnxsmith.passes.base import Exactness, ModelPass, Phase
from onnxsmith.passes.driver import TrackedModel

raise_opset = ModelPass(
    id="raise_opset",
    summary="Raise the opset where newer operators make the model measurably faster.",
    phase=Phase.RECOMPOSE,
    exactness=Exactness.EXACT,
    requires_benchmark=True,
)


def upgrade_opset(tracked_model: TrackedModel, opset: int, purpose: str) -> TrackedModel | None:
    """Return a copy of `tracked_model` at `opset`, or None if the version converter fails.

    `purpose` is a clause that completes the reason in the change log.
    """
    converted_model = convert_opset(tracked_model.model, opset)
    if converted_model is None:
        return None
    current_opset = graph_utils.get_opset(tracked_model.model)
    reason = f"the opset was raised from {current_opset} to {opset}, {purpose}"
    return tracked_model.track_pass_result(raise_opset, converted_model, reason)
