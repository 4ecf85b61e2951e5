import pytest

from worker import builders
from worker.assertions import raises_input_error


@pytest.mark.parametrize(
    ("second_graph", "substrings"),
    [
        ("(float[N, 4] z) => (float[N, 4] y) { y = Abs(z) }", ["input", "'x'", "'z'"]),
        ("(float[N, 4] x) => (float[N, 4] z) { z = Abs(x) }", ["output", "'y'", "'z'"]),
        ("(double[N, 4] x) => (double[N, 4] y) { y = Abs(x) }", ["'x'", "float64"]),
        ("(float[N, 4] x) => (int64[N, 4] y) { y = Cast<to = 7>(x) }", ["'y'", "int64"]),
        ("(float[1, 4] x) => (float[1, 4] y) { y = Abs(x) }", ["[N, 4]", "[1, 4]", "'shapes'"]),
    ],
    ids=["input_name", "output_name", "input_type", "output_type", "static_shape"],
)
def test_check_interfaces_rejects_mismatch(compare, output_directory, second_graph, substrings):
    first = builders.make_model("g (float[N, 4] x) => (float[N, 4] y) { y = Abs(x) }")
    with raises_input_error("different_interfaces", *substrings):
        compare(first, builders.make_model(f"g {second_graph}"))
    assert not output_directory.exists()


def test_check_interfaces_accepts_fixed_shapes_and_frozen_initializers(compare):
    first = builders.make_model(
        "g (float[N, 4] x, float[4] w) => (float[N, 4] y) { y = Mul(x, w) }", w=(4,)
    )
    second = builders.make_model("g (float[1, 4] x) => (float[1, 4] y) { y = Mul(x, w) }", w=(4,))
    report = compare(first, second, shapes={"N": 1})
    assert report.spec.freeze_initializers
    assert any("overrid" in line for line in report.verdict)
