import pytest

from worker.assertions import raises_input_error
from worker.model.examples import make_matmul_model


@pytest.mark.parametrize(
    ("shapes", "substrings"),
    [
        pytest.param({"n": 1}, ["'n'", "'N'"], id="unknown_name"),
        pytest.param({"N": [1]}, ["'N'", "'x'"], id="list_for_dimension"),
        pytest.param({"x": [1, 4]}, ["[1, 4]", "[N, 3]"], id="changed_static_dimension"),
        pytest.param({"N": 1, "x": 2}, ["'N'", "1 and 2"], id="conflicting_sizes"),
    ],
)
def test_fix_shapes_rejects_invalid_entry(optimize, shapes, substrings):
    with raises_input_error("bad_spec", *substrings):
        optimize(make_matmul_model(), shapes=shapes)
