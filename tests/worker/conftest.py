from functools import partial

import pytest

from worker import builders


@pytest.fixture
def optimize(tmp_path):
    """Return `optimize_proto`, bound to the test's temporary directory."""
    return partial(builders.optimize_proto, tmp_path)
