import pytest

from worker.assertions import raises_input_error
from worker.data.datasets import LABEL_BUDGET


@pytest.mark.parametrize(
    ("text", "fragments"),
    [
        ("1\n2\n", ["2 labels", "3 samples"]),
        ("file,label\n007.npz,1\nb.npz,2\ncafé.npz,0", ["'set/a b.npz'"]),
        ("x.npz,1\ny.npz,2\nz.npz,0", ["'set/007.npz'", "'x.npz'"]),
        ("007,1\na b,2\ncafé,0\n007,2", ["labels.csv:1", "labels.csv:4"]),
    ],
)
def test_match_label_records_rejects_missing_or_conflicting_label(load_labels, text, fragments):
    with raises_input_error("bad_labels", "labels.csv", *fragments):
        load_labels({"labels.csv": text}, budget=LABEL_BUDGET)


def test_match_label_records_requires_directory_for_duplicate_file_names(load_labels):
    names = ["a/1.npz", "b/1.npz"]
    assert load_labels({"labels.csv": "b/1.npz,4\na/1.npz,3"}, names) == [3, 4]
    with raises_input_error("bad_labels", "'a/1.npz'", "'b/1.npz'"):
        load_labels({"labels.csv": "1.npz,4"}, names, budget=LABEL_BUDGET)
