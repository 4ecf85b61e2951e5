"""Seeding of random operators, so that the outputs of two models are comparable."""

import zlib

import onnx_ir as ir

from onnxsmith.graph import graph_utils
from onnxsmith.graph.constants import get_scalar

# Most operators store their seed as a float32, which represents integers of this size exactly.
_SEED_MODULUS = 1 << 23


def is_random(node: ir.Node) -> bool:
    """Return whether `node` is a random operator, or a Dropout that may be in training mode."""
    op_name = graph_utils.get_op_name(node)
    if op_name == "Dropout":
        training_mode = graph_utils.get_input(node, 2)
        return training_mode is not None and get_scalar(training_mode) != 0
    return op_name in graph_utils.RANDOM_OPS


def find_random_nodes(model: ir.Model) -> list[ir.Node]:
    """Return the random nodes of `model`, including those in subgraphs and functions."""
    graphs = [model.graph, *(function.graph for function in model.functions.values())]
    return [node for graph in graphs for node in graph_utils.iter_nodes(graph) if is_random(node)]


def seed_random_nodes(model: ir.Model) -> ir.Model:
    """Return a copy of `model` whose random nodes produce the same sequence in each new session.

    A missing seed is derived from the node's name, which no rewrite changes.
    """
    seeded_model = model.clone()
    for node in find_random_nodes(seeded_model):
        seed = zlib.crc32((node.name or "").encode()) % _SEED_MODULUS
        typed_seed = seed if node.op_type == "Dropout" else float(seed)
        node.attributes.setdefault("seed", ir.convenience.convert_attribute("seed", typed_seed))
    return seeded_model
