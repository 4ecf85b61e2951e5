import pickle
import random
import zipfile

import pytest

from onnxsmith.common.errors import InputError
from worker import builders
from worker.assertions import raises_input_error
from worker.model.examples import MATMUL_GRAPH, make_matmul_model

VALID_MODEL = make_matmul_model().SerializeToString()


def serialize_unary_model(op_name="Relu", **versions):
    model = builders.make_model(
        f"g (float[N] x) => (float[N] y) {{ y = {op_name}(x) }}", **versions
    )
    if domain := op_name.rpartition(".")[0]:
        model.opset_import.add(domain=domain, version=1)
    return model.SerializeToString()


# The file content, the error code and a substring of the error.
INVALID_FILES = {
    "missing_file": (None, "model_not_found", "m.onnx"),
    "empty_file": (b"", "not_onnx", "empty"),
    "text": (b"hello there", "not_onnx", "torch.onnx.export"),
    "lfs_pointer": (b"version https://git-lfs.github.com/spec/v1\n", "not_onnx", "git lfs pull"),
    "html": (b"<!DOCTYPE html><html></html>", "not_onnx", "web page"),
    "pickle": (pickle.dumps({"w": 1}), "not_onnx", "pickle"),
    "truncated_in_weights": (VALID_MODEL[:5000], "truncated_model", "m.onnx"),
    "truncated_before_opsets": (VALID_MODEL[:-6], "invalid_model", "opset"),
    "non_utf8_input_name": (VALID_MODEL.replace(b"\x01x", b"\x01\xe9"), "invalid_model", "UTF-8"),
    "custom_operator": (serialize_unary_model("acme.Swirl"), "unknown_operator", "acme:Swirl"),
    "misspelled_operator": (serialize_unary_model("Rellu"), "unknown_operator", "Rellu"),
    "unsupported_opset": (serialize_unary_model(opset=99), "invalid_model", "99"),
    "unsupported_ir_version": (serialize_unary_model(ir_version=99), "invalid_model", "IR version"),
    "undefined_value": (
        builders.make_model(MATMUL_GRAPH).SerializeToString(),
        "invalid_model",
        "'w'",
    ),
}


@pytest.mark.parametrize("case", INVALID_FILES)
def test_optimize_rejects_invalid_file(optimize_path, input_directory, output_directory, case):
    content, code, substring = INVALID_FILES[case]
    path = input_directory / "m.onnx"
    if content is not None:
        path.write_bytes(content)
    with raises_input_error(code, substring):
        optimize_path(path)
    assert not output_directory.exists()


@pytest.mark.parametrize(
    ("member_names", "code", "substring"),
    [
        (["net/data.pkl", "net/version"], "not_onnx", "PyTorch checkpoint"),
        (["a.onnx", "b.onnx"], "several_models", "'a.onnx', 'b.onnx'"),
        (["notes.txt"], "not_onnx", "'notes.txt'"),
    ],
)
def test_optimize_rejects_archive_without_single_model(
    optimize_path, input_directory, member_names, code, substring
):
    path = input_directory / "m.zip"
    with zipfile.ZipFile(path, "w") as archive:
        for name in member_names:
            archive.writestr(name, VALID_MODEL)
    with raises_input_error(code, substring):
        optimize_path(path)


@pytest.mark.parametrize("seed", range(60))
def test_optimize_rejects_or_verifies_file_with_corrupt_byte(optimize_path, input_directory, seed):
    text = "g (float[N,3] x) => (float[N,3] y) { a = MatMul(x, w)  y = Softmax<axis=1>(a) }"
    content = bytearray(builders.make_model(text, w=(3, 3)).SerializeToString())
    rng = random.Random(seed)
    content[rng.randrange(len(content))] = rng.randrange(256)
    path = input_directory / "m.onnx"
    path.write_bytes(content)
    try:
        result = optimize_path(path).status
    except InputError as error:
        result = "rejected" if error.hint else error
    assert result in ("verified", "rejected")
