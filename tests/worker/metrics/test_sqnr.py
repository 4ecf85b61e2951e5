import numpy as np
import pytest

from worker.builders import make_samples

IDENTITY = "y = Identity(x)"


def test_sqnr_is_variance_over_mean_squared_error(compare_graphs):
    scaled = "y = Mul(x, factor)"
    output = compare_graphs(IDENTITY, scaled, factor=1.01)
    assert output.sqnr_db == pytest.approx(40, abs=0.1)
    assert not output.misses
    assert compare_graphs(IDENTITY, scaled, budget={"min_sqnr_db": 41}, factor=1.01).misses


def test_sqnr_ignores_common_offset(compare_graphs):
    output = compare_graphs("y = Add(x, right)", "y = Add(x, wrong)", right=1000.0, wrong=1000.1)
    assert output.sqnr_db == pytest.approx(20, abs=0.5)


def test_sqnr_uses_power_when_output_is_constant(compare_graphs):
    template = "z = Mul(x, zero)  y = Add(z, {})"
    bodies = template.format("right"), template.format("wrong")
    output = compare_graphs(*bodies, zero=0.0, right=5.0, wrong=5.005)
    assert output.sqnr_db == pytest.approx(60, abs=0.1)


def test_sqnr_reports_violation_when_one_sample_is_inaccurate(compare_graphs):
    samples = make_samples(31, x=(4, 32)) + make_samples(1, scale=1e-3, x=(4, 32))
    output = compare_graphs(IDENTITY, "y = Add(x, offset)", samples, offset=1e-3)
    assert output.sqnr_db > 55
    assert output.worst_sample_db < 5
    assert output.misses


def test_sqnr_reports_violation_when_small_slice_is_inaccurate(compare_graphs):
    sizes = np.where(np.arange(32) < 16, 640, 0.3).astype(np.float32)
    output = compare_graphs("y = Mul(x, sizes)", "s = Mul(x, sizes)  y = Round(s)", sizes=sizes)
    assert output.sqnr_db > 55
    assert output.worst_part_db < 5
    assert output.misses


def test_sqnr_has_no_slices_when_scores_have_rare_outliers(compare_graphs):
    samples = make_samples(8, x=(1, 1000))
    for index, feed in enumerate(samples):
        feed["x"][0, index] = 14
    signature = "g (float[N,1000] x) => (float[N,1000] y)"
    output = compare_graphs(IDENTITY, "y = Add(x, offset)", samples, signature, offset=0.01)
    assert output.worst_part is None
