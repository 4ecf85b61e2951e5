import numpy as np
import pytest

from worker.builders import make_samples


def test_cosine_is_mean_similarity_over_samples(compare_graphs):
    samples = make_samples(8, x=(4, 32))
    similarities = []
    for feed in samples:
        expected = feed["x"].ravel()
        actual = expected + 0.1
        similarities.append(expected @ actual / np.linalg.norm(expected) / np.linalg.norm(actual))
    budget = {"min_sqnr_db": 0, "min_cosine": 0.999}
    output = compare_graphs(
        "y = Identity(x)", "y = Add(x, offset)", samples, budget=budget, offset=0.1
    )
    assert output.cosine == pytest.approx(np.mean(similarities), abs=1e-6)
    assert len(output.misses) == 1
