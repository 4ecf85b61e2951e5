import onnx
import pytest

import onnxsmith
from onnxsmith.schemas.report import GateError
from worker.builders import make_model, make_samples

FLOAT_SIGNATURE = "g (float[N,32] x) => (float[N,32] y)"


@pytest.fixture
def compare_graphs(tmp_path):
    """Compare two graph bodies that differ in one known way, and return the output's accuracy."""

    def compare(
        first_body, second_body, samples=None, signature=FLOAT_SIGNATURE, budget=None, **constants
    ):
        paths = tmp_path / "first.onnx", tmp_path / "second.onnx"
        for path, body in zip(paths, (first_body, second_body), strict=True):
            used_constants = {name: value for name, value in constants.items() if name in body}
            onnx.save(make_model(f"{signature} {{ {body} }}", **used_constants), path)
        spec = {"budget": {"min_sqnr_db": 30, **(budget or {})}, "measure_latency": False}
        samples = samples or make_samples(32, x=(4, 32))
        try:
            report = onnxsmith.compare(*paths, samples, spec, out=tmp_path / "out")
        except GateError as error:
            report = error.report
        return report.accuracy.outputs[0]

    return compare
