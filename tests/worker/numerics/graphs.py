"""Constants and shape inference for the tests of the data-flow analyses."""

import numpy as np
import onnx_ir as ir

from onnxsmith.graph import shape_inference

FREQUENCIES = (10_000.0 ** (-np.arange(256) / 256)).astype(np.float32)
CONSTANTS = {
    "zero": np.array(0),
    "one": np.array(1),
    "start": np.array([0]),
    "last_axis": np.array([-1]),
    "frequencies": FREQUENCIES,
    "frequency_row": FREQUENCIES[None],
}


def infer_graph(proto):
    model = ir.from_proto(proto)
    for node in [node for node in model.graph if node.op_type == "Constant"]:
        node.outputs[0].const_value = ir.convenience.get_const_tensor(node.outputs[0])
    shape_inference.declare_input_dims(model)
    shape_inference.infer_model(model)
    return model.graph
