from hypothesis import given, settings
from hypothesis import strategies as st

from onnxsmith.reporting.svg_plot import Axis


@settings(max_examples=200, deadline=None, derandomize=True)
@given(st.lists(st.floats(-1e10, 1e10).map(lambda value: round(value, 3)), min_size=1))
def test_axis_covers_values_with_bounded_tick_count(values):
    axis = Axis(values)
    assert all(0 < axis.to_percent(value) < 100 for value in values)
    assert 2 <= len(axis.tick_labels) <= 9
