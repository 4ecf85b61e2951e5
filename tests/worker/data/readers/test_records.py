import pytest

from worker.assertions import raises_input_error


@pytest.mark.parametrize(
    ("text", "fragment"),
    [
        ('{"x": [1, 2, 3]}\n{"x": [1, 2,]}', "line 2"),
        ('{"x": [1, 2, 3], "x": [4, 5, 6]}', "key 'x'"),
        ("[" * 100_000, "nested"),
        ("\n", "no samples"),
    ],
    ids=["trailing_comma", "duplicate_key", "deep_nesting", "empty"],
)
def test_read_records_rejects_invalid_json_lines(load_samples, samples_directory, text, fragment):
    (samples_directory / "s.jsonl").write_text(text)
    with raises_input_error("bad_samples", "'s.jsonl'", fragment):
        load_samples(samples_directory)
