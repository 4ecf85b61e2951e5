import numpy as np


def test_validity_reports_one_new_nan_at_any_budget(compare_graphs):
    output = compare_graphs(
        "y = Identity(x)",
        "is_large = Greater(x, limit)  y = Where(is_large, invalid, x)",
        budget={"min_sqnr_db": 0},
        limit=3.0,
        invalid=np.float32("nan"),
    )
    assert "NaN" in output.misses[0]
