import pytest

from worker import builders
from worker.diff.examples import RESNET_SAMPLES, list_changes, make_resnet, rename_internals


def make_branching_model(operands="x, z", alpha=0.1, op_type="Sin"):
    return builders.make_model(f"""g (float[4] x, float[4] z, bool c) => (float[4] y) {{
        [sub] d = Sub({operands})  [leaky] l = LeakyRelu<alpha = {alpha}>(d)
        [if] y = If(c) <then_branch = t () => (float[4] a) {{ [inner] a = {op_type}(l) }},
                        else_branch = e () => (float[4] b) {{ b = Neg(l) }}> }}""")


@pytest.mark.parametrize(
    ("modification", "expected_change"),
    [
        ({"operands": "z, x"}, ("Sub with other inputs", ["sub"])),
        ({"alpha": 0.2}, ("LeakyRelu with other attributes", ["leaky"])),
        ({"op_type": "Cos"}, ("Sin → Cos", ["inner"])),
    ],
    ids=["inputs", "attribute", "subgraph"],
)
def test_compute_changes_detects_modification(tmp_path, modification, expected_change):
    changes = list_changes(tmp_path, make_branching_model(), make_branching_model(**modification))
    assert changes == [expected_change]


def test_compute_changes_groups_fused_nodes(compare, optimize):
    fused_model = rename_internals(optimize(make_resnet()).model)
    report = compare(make_resnet(), fused_model, RESNET_SAMPLES)
    assert [(change.rule, change.origins) for change in report.changes] == [
        ("Conv + BatchNormalization → Conv", [f"conv{index}", f"norm{index}"]) for index in range(3)
    ]
