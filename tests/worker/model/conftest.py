import pytest

import onnxsmith


@pytest.fixture
def input_directory(tmp_path):
    directory = tmp_path / "input"
    directory.mkdir()
    return directory


@pytest.fixture
def output_directory(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def optimize_path(output_directory):
    """Return a function that optimizes the model at a path, without benchmarks."""

    def run_optimization(path):
        return onnxsmith.optimize(path, None, {"measure_latency": False}, out=output_directory)

    return run_optimization
