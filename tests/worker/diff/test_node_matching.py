from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from onnxsmith.diff import node_matching
from worker import builders
from worker.diff.examples import list_changes, make_resnet, rename_internals

BLOCK_COUNT = 40


@settings(max_examples=10, deadline=None, derandomize=True)
@given(st.sets(st.integers(0, BLOCK_COUNT - 1), max_size=6))
def test_match_nodes_finds_exactly_the_removed_nodes(tmp_path_factory, block_indices):
    removed_names = [f"norm{index}" for index in sorted(block_indices)]
    second = make_resnet(BLOCK_COUNT)
    nodes = second.graph.node
    for name in removed_names:
        node_index = [node.name for node in nodes].index(name)
        nodes[node_index - 1].output[0] = nodes[node_index].output[0]
        del nodes[node_index]
    directory = tmp_path_factory.mktemp("store")
    changes = list_changes(directory, make_resnet(BLOCK_COUNT), rename_internals(second))
    assert changes == [("BatchNormalization removed", [name]) for name in removed_names]


def make_chain_model(exp_indices):
    """Return a chain of 200 unary nodes, with an Exp after each node in `exp_indices`."""
    op_types = []
    for index in range(200):
        op_types.append(("Sin", "Cos", "Abs", "Neg", "Tanh")[index * index % 7 % 5])
        if index in exp_indices:
            op_types.append("Exp")
    nodes = " ".join(
        f"x{index + 1} = {op_type}(x{index})" for index, op_type in enumerate(op_types)
    )
    text = f"g (float[4] x0) => (float[4] y) {{ {nodes} y = Relu(x{len(op_types)}) }}"
    return builders.make_model(text)


def test_match_nodes_aligns_models_longer_than_window(tmp_path, monkeypatch):
    monkeypatch.setattr(node_matching, "_WINDOW_LENGTH", 16)
    changes = list_changes(
        tmp_path, make_chain_model({3, 15, 16, 120}), make_chain_model({60, 199})
    )
    assert Counter(rule for rule, _ in changes) == {"Exp removed": 4, "Exp added": 2}
