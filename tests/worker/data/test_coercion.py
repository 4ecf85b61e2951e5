import numpy as np
import pytest

from worker.assertions import raises_input_error
from worker.data.datasets import ARRAY_INPUTS, FEATURES, LABEL_BUDGET, TOKEN_IDS

VALID_ARRAYS = {"x": FEATURES[0], "ids": TOKEN_IDS[0]}


@pytest.mark.parametrize(
    ("arrays", "code", "fragments"),
    [
        ({"x": FEATURES[0], "idz": TOKEN_IDS[0]}, "sample_name", ["'idz'", "'ids'?"]),
        ({"x": FEATURES[0]}, "sample_name", ["input 'ids'"]),
        ({"arr_0": FEATURES[0]}, "sample_name", ["numpy.savez"]),
        (VALID_ARRAYS | {"x": np.ones((1, 4))}, "sample_shape", ["[1, 4]", "float32 [N, 3]"]),
        (VALID_ARRAYS | {"ids": TOKEN_IDS[0] + 0.5}, "sample_type", ["float64", "int64 [N, T]"]),
        (VALID_ARRAYS | {"x": np.ones((1, 3), np.uint8)}, "sample_type", ["uint8", "Preprocess"]),
        (VALID_ARRAYS | {"x": np.full((1, 3), 1e60)}, "sample_type", ["1e+60"]),
        (VALID_ARRAYS | {"ids": np.array([[1 << 63]], np.uint64)}, "sample_type", [str(1 << 63)]),
    ],
)
def test_coerce_inputs_rejects_incompatible_array(
    load_samples, samples_directory, arrays, code, fragments
):
    np.savez(samples_directory / "bad.npz", **arrays)
    with raises_input_error(code, "bad.npz", *fragments):
        load_samples(samples_directory, ARRAY_INPUTS, budget=LABEL_BUDGET)


@pytest.mark.parametrize(
    ("text", "fragments"),
    [
        ('{"x": [1, 2, 3]}\n{"x": [1, "2", 3]}', ["s.jsonl:2", "'2'"]),
        ('{"x": [1, null, 3]}', ["null"]),
        ('{"x": [[1, 2, 3], [4]]}', ["'x'", "equal lengths"]),
    ],
    ids=["string", "null", "ragged"],
)
def test_coerce_inputs_rejects_invalid_json_value(load_samples, samples_directory, text, fragments):
    (samples_directory / "s.jsonl").write_text(text)
    with raises_input_error("sample_type", *fragments):
        load_samples(samples_directory)
