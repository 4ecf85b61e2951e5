import pytest

from onnxsmith.reporting import formatting


@pytest.mark.parametrize(
    ("format_value", "value", "expected"),
    [
        (formatting.format_file_size, 999, "999 B"),
        (formatting.format_file_size, 999_900, "1 MB"),
        (formatting.format_file_size, 90_387_606, "90.4 MB"),
        (formatting.format_duration, 0.0123, "12.3 µs"),
        (formatting.format_duration, 2_500_000, "2,500 s"),
        (formatting.format_percent, 0.99999, ">99.9%"),
        (formatting.format_percent, 1, "100%"),
        (formatting.format_decibels, 200, "equal"),
    ],
)
def test_formatters_round_at_unit_boundaries(format_value, value, expected):
    assert format_value(value) == expected
