import pytest

from worker.assertions import raises_input_error
from worker.data.datasets import LABEL_BUDGET


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("labels.txt", "2\r\n0\r\n\r\n1"),
        ("labels.txt", "café.npz 1\na b.npz 0\n007.npz 2\n"),
        ("labels.csv", "label\n2\n0\n1\n"),
        ("labels.csv", ",label\n2,1.0\n0,2.0\n1,0.0\n"),
        ("labels.csv", "file,label\ncafé.npz,1\nother.npz,5\n007.npz,2\na b.npz,0\n"),
        ("labels.csv", "1,café\n2,7\n0,a b\n"),
        ("labels.csv", "Foto,Klasse\ncafé,1\n7,2\na b,0\n"),
        (
            "Labels.CSV",
            "sep=;\nLabels;\n\nFile Name;Class ID;\n007.npz;2,0;\na b.npz; 0;\ncafé;1\n;;",
        ),
        (
            "val_labels.tsv",
            "path\tlabel\nC:\\d\\set\\007.npz\t2\n./A B.NPZ\t0\ncafe\u0301.npz\t1\n",
        ),
        ("labels.csv", '"image" , "label"\n"007.npz" , "2"\n"a b.npz" , "0"\n"café.npz" , "1"\n'),
        ("labels.json", '{"café.npz": 1, "007.npz": 2, "a b.npz": "0"}'),
        ("labels.csv", "file,label\n007.npz,\uff12\na\xa0b.npz,0\ncafé.npz,1"),
        ("labels.json", "[2, 0, 1]"),
        ("labels.csv", ",0\n0,2\n1,0\n2,1\n"),
        ("labels.csv", ",0\ncafé.npz,1\n007.npz,2\na b.npz,0\n"),
        (
            "metadata.jsonl",
            '{"file_name": "café.npz", "label": 1}\n{"file_name": "007.npz", "label": 2}\n'
            '{"file_name": "a b.npz", "label": 0}',
        ),
    ],
)
def test_read_label_records_supports_common_formats(load_labels, name, text, encoding):
    assert load_labels({name: text}, encoding=encoding) == [2, 0, 1]


@pytest.mark.parametrize("text", ["file,label\n#1.npz,4\n2.npz,5", "# a note\n2.npz,5\n#1.npz,4"])
def test_read_label_records_keeps_row_when_file_name_starts_with_hash(load_labels, text):
    assert load_labels({"labels.csv": text}, ["#1.npz", "2.npz"], budget=LABEL_BUDGET) == [4, 5]


def test_read_label_records_keeps_first_row_when_class_name_is_a_column_name(load_labels):
    files = {"labels.csv": "1.npz,target\n2.npz,image", "classes.txt": "image\ntarget"}
    assert load_labels(files, ["1.npz", "2.npz"], budget=LABEL_BUDGET) == [1, 0]


@pytest.mark.parametrize(
    ("text", "fragments"),
    [
        ("file,label\n007,1\na b,1,5\ncafé,0", ["Line 3", "3 cells"]),
        ('file,label\n"007,1\na b,2\n', ["line 2", "quotes"]),
    ],
)
def test_read_label_records_rejects_malformed_row(load_labels, text, fragments):
    with raises_input_error("bad_samples", "labels.csv", *fragments):
        load_labels({"labels.csv": text}, budget=LABEL_BUDGET)
