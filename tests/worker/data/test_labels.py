import numpy as np
import pytest

from onnxsmith.common.errors import InputError
from worker.assertions import raises_input_error
from worker.builders import make_model
from worker.data.datasets import ARRAY_INPUTS, LABEL_BUDGET, RECORDS


@pytest.mark.parametrize(
    "files",
    [
        {"metadata.jsonl": '{"file_name": "007.npz", "text": "a cat"}'},
        {"labels.csv": "file,label\n007,3.5\na b,1\ncafé,2"},
        {"labels.csv": '"unclosed'},
        {"labels.json": "{"},
        {"labels.xlsx": "PK"},
        {"labels.csv": "1\n2\n3", "labels.txt": "1\n2\n3"},
        {"classes.txt": "a", "class_names.txt": "b"},
    ],
)
def test_resolve_labels_rejects_invalid_file_only_when_required(load_labels, files):
    assert load_labels(files) == [None] * 3
    with pytest.raises(InputError):
        load_labels(files, budget=LABEL_BUDGET)


@pytest.mark.parametrize("label", [np.array([{}, {}]), np.arange(5), np.array([0.5, 1.5])])
def test_resolve_labels_rejects_invalid_array_only_when_required(
    load_samples, samples_directory, label
):
    np.savez(samples_directory / "all.npz", x=np.eye(3)[:2], label=label)
    assert [sample.label for sample in load_samples(samples_directory)] == [None, None]
    with pytest.raises(InputError):
        load_samples(samples_directory, budget=LABEL_BUDGET)


def test_resolve_labels_rejects_fractional_inline_label(load_samples, samples_directory):
    np.savez(samples_directory / "bad.npz", **RECORDS[0] | {"label": 0.5})
    with raises_input_error("bad_labels", "bad.npz", "integer"):
        load_samples(samples_directory, ARRAY_INPUTS, budget=LABEL_BUDGET)


def test_resolve_labels_maps_class_names_with_class_list(load_labels):
    files = {"labels.txt": "Owl\ncat\nred fox", "classes.txt": "cat\nred fox\nowl"}
    assert load_labels(files) == [2, 0, 1]


@pytest.mark.parametrize("name", ["classes.txt", "labels.txt"])
def test_resolve_labels_maps_directory_names_with_class_list(load_labels, name):
    assert load_labels({name: "owl\ndog\ncat"}, ["cat/1.npz", "owl/1.npz"]) == [2, 0]


def test_resolve_labels_ignores_directory_names_without_class_list(load_labels):
    assert load_labels({}, ["cat/1.npz", "owl/1.npz"]) == [None, None]


def test_resolve_labels_rejects_unknown_class_name_only_when_required(load_labels):
    files = {"labels.csv": "label\ncat\ncat\ndog"}
    assert load_labels(files) == [None] * 3
    with raises_input_error("bad_labels", "'cat'", "labels.csv:2", "classes.txt"):
        load_labels(files, budget=LABEL_BUDGET)


@pytest.mark.parametrize(
    ("text", "fragments"),
    [
        ("label\n1\n1.5\n2", ["'1.5'", "labels.csv:3"]),
        ("label\n1\n1.000\n2", ["'1.000'", "labels.csv:3"]),
        ("file,label\n007,1\na b,\ncafé,0", ["'labels.csv:3'", "no label"]),
        ("007.npz,n/a\na b.npz,1\ncafé.npz,0", ["'n/a'", "labels.csv:1"]),
    ],
)
def test_resolve_labels_rejects_invalid_class_index(load_labels, text, fragments):
    with raises_input_error("bad_labels", *fragments):
        load_labels({"labels.csv": text}, budget=LABEL_BUDGET)


def test_resolve_labels_names_unlabeled_sample_when_required(load_labels):
    with raises_input_error("bad_labels", "'set/a b.npz'"):
        load_labels({"labels.json": "[1, null, 0]"}, budget=LABEL_BUDGET)


def test_optimize_reports_accuracy_drop_with_label_file(optimize, samples_directory):
    model = make_model("g (float[N,3] x) => (float[N,3] y) { y = Softmax(x) }")
    logits = np.random.default_rng(0).random((12, 3))
    np.save(samples_directory / "x.npy", logits)
    np.savetxt(samples_directory / "labels.txt", logits.argmax(1))
    report = optimize(model, samples_directory, budget=LABEL_BUDGET).report
    assert report.accuracy.outputs[0].points_lost == 0
