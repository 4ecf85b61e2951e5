import json
import shutil
import tracemalloc
import zipfile
from functools import partial

import ml_dtypes
import numpy as np
import onnx
import pytest
from PIL import Image
from safetensors.numpy import save_file

from worker.assertions import raises_input_error
from worker.builders import make_model
from worker.data.datasets import (
    ARRAY_INPUTS,
    FEATURES,
    LABELS,
    NCHW_INPUT,
    PIXELS,
    RECORDS,
    STACK,
    TOKEN_IDS,
    assert_equals_records,
    convert_to_nchw,
)


def convert_to_lists(arrays):
    return {name: array.tolist() for name, array in arrays.items()}


def change_dtypes(record):
    return record | {"x": record["x"].astype(">f8"), "ids": record["ids"].astype(np.int32)}


def remove_batch_axis(record):
    return record | {"x": record["x"][0], "ids": record["ids"][0]}


def write_npz_per_sample(directory, transform_record=dict):
    for index, record in enumerate(RECORDS):
        np.savez(directory / f"{index}.npz", **transform_record(record))


def write_npz_stack(directory, arrays, save_arrays=np.savez):
    save_arrays(directory / "all.npz", **arrays)


def write_npy_directory_per_sample(directory):
    for index, record in enumerate(RECORDS):
        (directory / str(index)).mkdir()
        for name, array in record.items():
            np.save(directory / str(index) / name, array)


def write_npy_stack_per_input(directory):
    for name, array in (("x", FEATURES), ("ids", TOKEN_IDS), ("labels", LABELS)):
        np.save(directory / name, array)


def write_onnx_test_data(directory):
    for index, record in enumerate(RECORDS):
        sample_directory = directory / f"test_data_set_{index}"
        sample_directory.mkdir()
        for stem, key in (("input_0", "x"), ("input_1", "ids"), ("output_0", "x")):
            tensor = onnx.numpy_helper.from_array(record[key])
            onnx.save_tensor(tensor, sample_directory / f"{stem}.pb")
    np.savetxt(directory / "labels.txt", LABELS)


def write_json_per_sample(directory):
    for index, record in enumerate(JSON_RECORDS):
        (directory / f"{index}.JSON").write_text(json.dumps(record, indent=1))


def write_json_lines(directory):
    lines = (json.dumps({"id": f"s{index}", **record}) for index, record in enumerate(JSON_RECORDS))
    (directory / "all.jsonl").write_text("\r\n\r\n".join(lines), "utf-8-sig")


def write_json_document(directory, document, encoding="utf-8"):
    (directory / "all.json").write_text(json.dumps(document), encoding)


def write_safetensors_per_sample(directory):
    for index, record in enumerate(RECORDS):
        save_file(record, directory / f"{index}.safetensors")


def write_safetensors_stack(directory):
    save_file(STACK, directory / "all.safetensors")


JSON_RECORDS = [convert_to_lists(record) for record in RECORDS]
FORTRAN_STACK = {name: np.asfortranarray(array) for name, array in STACK.items()}
WRITERS = {
    "npz_per_sample": write_npz_per_sample,
    "npz_different_dtypes": partial(write_npz_per_sample, transform_record=change_dtypes),
    "npz_without_batch_axis": partial(write_npz_per_sample, transform_record=remove_batch_axis),
    "npz_batch": partial(write_npz_stack, arrays=STACK, save_arrays=np.savez_compressed),
    "npz_extra_axis": partial(
        write_npz_stack, arrays={"x": FEATURES, "ids": TOKEN_IDS, "labels": LABELS}
    ),
    "npz_fortran_order": partial(write_npz_stack, arrays=FORTRAN_STACK),
    "npy_per_input": write_npy_stack_per_input,
    "npy_directory_per_sample": write_npy_directory_per_sample,
    "onnx_test_data": write_onnx_test_data,
    "json_per_sample": write_json_per_sample,
    "json_lines": write_json_lines,
    "json_list": partial(write_json_document, document=JSON_RECORDS, encoding="utf-16"),
    "json_instances": partial(write_json_document, document={"instances": JSON_RECORDS}),
    "json_stack": partial(write_json_document, document=convert_to_lists(STACK)),
    "safetensors_per_sample": write_safetensors_per_sample,
    "safetensors_stack": write_safetensors_stack,
}


@pytest.mark.parametrize("container", ["directory", "zip", "gztar", "nested_zip"])
@pytest.mark.parametrize("sample_format", WRITERS)
def test_read_samples_returns_equal_samples_for_every_format(
    load_samples, tmp_path, samples_directory, sample_format, container
):
    (samples_directory / "my samples").mkdir()
    WRITERS[sample_format](samples_directory / "my samples")
    (samples_directory / "__MACOSX").mkdir()
    for name in ("__MACOSX/._0.npz", ".DS_Store", "README.txt", "config.json", "preview.png"):
        (samples_directory / name).write_text("not a sample")
    source = samples_directory
    if container != "directory":
        archive_format = container.removeprefix("nested_")
        source = shutil.make_archive(tmp_path / "set", archive_format, samples_directory)
    if container == "nested_zip":
        with zipfile.ZipFile(tmp_path / "artifact.zip", "w") as outer_archive:
            outer_archive.write(source, "set.zip")
        source = outer_archive.filename
    assert_equals_records(load_samples(source, ARRAY_INPUTS))


@pytest.mark.parametrize(
    "source", [RECORDS, STACK, iter(JSON_RECORDS)], ids=["list", "stack", "iterator"]
)
def test_read_samples_accepts_python_objects(load_samples, source):
    assert_equals_records(load_samples(source, ARRAY_INPUTS))


@pytest.mark.parametrize("sample_format", ["npz_batch", "onnx_test_data", "json_lines"])
def test_int8_result_is_independent_of_sample_format(optimize, samples_directory, sample_format):
    model = make_model(
        f"""g ({ARRAY_INPUTS}) => (float[N,64] y) {{
            a = MatMul(x, up)  b = Relu(a)  y = MatMul(b, w) }}""",
        up=(3, 64),
        w=(64, 64),
    )
    WRITERS[sample_format](samples_directory)
    expected = optimize(model, RECORDS, precision="int8")
    actual = optimize(model, samples_directory, precision="int8")
    assert "int8" in expected.report.summary.plan
    assert actual.model == expected.model
    assert actual.report.accuracy == expected.report.accuracy


def test_read_samples_preserves_sequences_strings_and_bfloat16(load_samples, samples_directory):
    arrays = {"s[0]": FEATURES[0], "s[1]": FEATURES[1], "w": ["é\n", ""], "h": [0.5, 2.0]}
    np.savez(samples_directory / "0.npz", **arrays)
    [sample] = load_samples(samples_directory, "seq(float[1,3]) s, string[2] w, bfloat16[2] h")
    feed = sample.load_inputs()
    np.testing.assert_array_equal(feed["s"], FEATURES[:2])
    assert feed["w"].tolist() == ["é\n", ""]
    np.testing.assert_array_equal(feed["h"], np.array([0.5, 2], ml_dtypes.bfloat16), strict=True)


def test_read_samples_drops_duplicates(load_samples):
    assert len(load_samples([*RECORDS, *RECORDS], ARRAY_INPUTS)) == len(RECORDS)


def test_read_samples_rejects_images_section_for_arrays(load_samples):
    with raises_input_error("bad_spec", "'images'"):
        load_samples([{"x": convert_to_nchw(PIXELS)}], NCHW_INPUT, images="unit")


@pytest.mark.parametrize("source_type", ["stack", "iterator"])
def test_read_samples_uses_bounded_memory(load_samples, samples_directory, source_type):
    sample_count = 64
    width = 1 << 16
    if source_type == "stack":
        source = samples_directory / "s.npz"
        np.savez_compressed(source, x=np.mgrid[:sample_count, :width][0].astype(np.float32))
    else:
        source = ({"x": np.full((1, width), index, np.float32)} for index in range(sample_count))
    tracemalloc.start()
    samples = load_samples(source, f"float[N,{width}] x")
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert [sample.load_inputs()["x"][0, -1] for sample in samples] == list(range(sample_count))
    dataset_bytes = sample_count * width * np.dtype(np.float32).itemsize
    assert peak_bytes < dataset_bytes / 4


@pytest.mark.parametrize("suffix", [".npz", ".pb", ".png"])
def test_read_samples_rejects_sample_over_size_limit(
    load_samples, samples_directory, monkeypatch, suffix
):
    monkeypatch.setenv("ONNXSMITH_MAX_SAMPLE_MB", "1")
    path = samples_directory / f"input_0{suffix}"
    if suffix == ".npz":
        np.savez_compressed(path, x=np.zeros((1, 3, 400, 400)))
    elif suffix == ".pb":
        onnx.save_tensor(onnx.TensorProto(data_type=onnx.TensorProto.FLOAT, dims=[1 << 40]), path)
    else:
        Image.new("L", (400, 400)).save(path)
    images = "unit" if suffix == ".png" else None
    with raises_input_error("over_limit", f"'{path.name}'", "ONNXSMITH_MAX_SAMPLE_MB"):
        load_samples(samples_directory, "float[N,3,H,W] x", images=images)
