import numpy as np
import pytest

from onnxsmith.evaluation.signatures import Cause, compute_signature, find_cause


@pytest.mark.parametrize("seed", range(20))
def test_find_cause_ignores_batch_size_and_detects_one_changed_element(seed):
    generator = np.random.default_rng(seed)
    row = generator.integers(0, 1 + seed % 3, (1, 3, 5)).astype(generator.choice(["f", "i8", "?"]))
    tensors = [row.repeat(size, 0) for size in generator.integers(1, 5, 6)]
    assert find_cause([compute_signature(tensor) for tensor in tensors]) is Cause.CONSTANT
    changed = tensors[generator.integers(6)]
    index = generator.integers(changed.size)
    changed.flat[index] = not changed.flat[index]
    assert find_cause([compute_signature(tensor) for tensor in tensors]) is None
