import onnx
import pytest

import onnxsmith


@pytest.fixture
def output_directory(tmp_path):
    return tmp_path / "compared"


@pytest.fixture
def compare(tmp_path, output_directory):
    """Return a function that compares two protos. `measure_latency` defaults to False."""

    def compare_protos(first, second, samples=None, **spec):
        first_path = tmp_path / "first.onnx"
        second_path = tmp_path / "second.onnx"
        onnx.save(first, first_path)
        onnx.save(second, second_path)
        spec = {"measure_latency": False} | spec
        return onnxsmith.compare(first_path, second_path, samples, spec, out=output_directory)

    return compare_protos


@pytest.fixture
def compare_with_failed_gate(compare):
    """Return a function that expects `compare` to raise `GateError`, and returns its report."""

    def compare_protos(*arguments, **spec):
        with pytest.raises(onnxsmith.GateError) as exception_info:
            compare(*arguments, **spec)
        return exception_info.value.report

    return compare_protos
