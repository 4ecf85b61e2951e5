"""Evaluation of a single node with the CPU kernel that would compute it at run time."""

from collections.abc import Sequence

import numpy as np
import onnx
import onnx_ir as ir

from onnxsmith.graph import graph_utils
from onnxsmith.runtimes.base import SessionError
from onnxsmith.runtimes.ort_cpu import CPU_RUNTIME


def evaluate_node(
    node: ir.Node, arrays: Sequence[np.ndarray | None], model: ir.Model
) -> list[np.ndarray] | None:
    """Run `node` on `arrays`, one per input, at the opset of `model`.

    Returns None if the runtime rejects the node or an output is not a tensor.
    """
    node_proto = ir.serde.serialize_node(node)
    graph = onnx.GraphProto(name="single_node")
    feed = {}
    for index, array in enumerate(arrays):
        if array is None:
            continue
        name = f"input {index} of {node.name}"
        node_proto.input[index] = name
        if array.dtype.kind in "OS":
            array = np.vectorize(bytes.decode, [object])(array, errors="surrogateescape")
        feed[name] = np.asarray(array, order="C")
        data_type = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        graph.input.append(onnx.helper.make_tensor_value_info(name, data_type, None))
    graph.node.append(node_proto)
    for value in graph_utils.get_outputs(node):
        graph.output.add(name=value.name)
    opsets = [onnx.helper.make_opsetid("", graph_utils.get_opset(model))]
    proto = onnx.ModelProto(graph=graph, opset_import=opsets, ir_version=model.ir_version)
    try:
        outputs = CPU_RUNTIME.create_session(proto, optimize=False).run_inference(feed)
    except SessionError:
        return None
    if not all(isinstance(output, np.ndarray) for output in outputs):
        return None
    return [output.copy() for output in outputs]
