import numpy as np

from onnxsmith.passes.legalization import LEGALIZATION_RULES
from onnxsmith.passes.rules import RULES
from service.harness import assert_command_failed, encode_npz, run_command


def test_inspect_describes_model_when_samples_are_invalid(model, tmp_path):
    samples = tmp_path / "a.npz"
    samples.write_bytes(encode_npz(x=np.zeros((4, 31), np.float32)))
    result = run_command("inspect", model, "--samples", samples)
    assert_command_failed(result, 2, "a.npz")
    rows = [line.split() for line in result.stdout.splitlines()]
    assert ["MatMul", "1"] in rows
    assert ["input", "x"] in [row[:2] for row in rows]


def test_rules_lists_every_rule_id():
    listed_ids = [line.split()[0] for line in run_command("rules").stdout.splitlines()]
    assert listed_ids == [rule.id for rule in [*RULES, *LEGALIZATION_RULES]]
