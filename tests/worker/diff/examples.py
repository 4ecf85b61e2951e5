"""Models and helpers shared by the tests of the `diff` package."""

import onnx

from onnxsmith.diff.differences import compute_changes
from onnxsmith.diff.node_matching import match_nodes
from onnxsmith.model.loading import deserialize_model
from onnxsmith.model.weight_store import WeightStore
from worker import builders

RESNET_SAMPLES = builders.make_samples(12, x=(1, 8, 8, 8))


def make_resnet(block_count=3):
    """Return a chain of residual blocks, with nodes named conv0, norm0, add0, relu0 and so on."""
    blocks = []
    weights = {}
    block_input = "x"
    for index in range(block_count):
        blocks.append(f"""
            [conv{index}] c{index} = Conv<pads = [1, 1, 1, 1]>({block_input}, w{index})
            [norm{index}] n{index} = BatchNormalization(c{index}, scale, shift, shift, scale)
            [add{index}] a{index} = Add(n{index}, {block_input})
            [relu{index}] r{index} = Relu(a{index})""")
        weights[f"w{index}"] = (8, 8, 3, 3)
        block_input = f"r{index}"
    text = f"""net (float[N, 8, 8, 8] x) => (float[N, 8, 8, 8] y) {{
        {" ".join(blocks)} [last] y = Neg({block_input}) }}"""
    return builders.make_model(text, scale=[1.5] * 8, shift=[0.1] * 8, **weights)


def rename_internals(model):
    """Return a copy of `model` with different names for its nodes and intermediate values."""
    renamed = onnx.ModelProto.FromString(model.SerializeToString())
    graph = renamed.graph
    preserved_names = {value_info.name for value_info in (*graph.input, *graph.output)} | {""}
    for tensor in graph.initializer:
        tensor.name = f"v_{tensor.name[::-1]}"
    for index, node in enumerate(graph.node):
        node.name = f"node{index}"
        for names in (node.input, node.output):
            names[:] = [name if name in preserved_names else f"v_{name[::-1]}" for name in names]
    graph.ClearField("value_info")
    return renamed


def list_changes(directory, first, second):
    """Return the `rule` and `origins` of each change between two protos."""
    store = WeightStore(directory)
    matching = match_nodes(deserialize_model(first, store), deserialize_model(second, store))
    return [(change.rule, change.origins) for change in compute_changes(matching)]
