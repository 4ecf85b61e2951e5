"""The client replaces only the files that onnxsmith wrote."""

import pytest

import onnxsmith
from onnxsmith.reporting.output_ownership import MANIFEST_FILE
from onnxsmith_service.client.download import extract_model_archive
from service.harness import UNTIMED_SPEC, encode_zip, get_accepted_job_id
from worker.assertions import raises_input_error

pytestmark = pytest.mark.local


def test_client_submits_nothing_when_user_file_conflicts(client, server, model, tmp_path):
    (tmp_path / "report.md").write_text("user")
    with raises_input_error("bad_output"):
        client.optimize(model, out=tmp_path)
    with raises_input_error("bad_output"):
        client.compare(model, model, out=tmp_path)
    assert server.list_items("/v1/jobs") == []
    assert (tmp_path / "report.md").read_text() == "user"


def test_download_replaces_results_but_not_user_model(client, model, tmp_path):
    output_directory = tmp_path / "out"
    output_model = output_directory / "model.onnx"
    onnxsmith.optimize(model, spec=UNTIMED_SPEC, out=output_directory)
    job = client.wait(client.submit(model, spec=UNTIMED_SPEC).id)
    assert all(path.is_file() for path in client.download(job.id, output_directory))
    with raises_input_error("bad_output"):
        client.optimize(output_model, out=output_directory)

    output_model.write_bytes(b"user")
    with raises_input_error("bad_output"):
        client.download(job.id, output_directory)
    with raises_input_error("bad_output"):
        client.finish(job, output_directory)
    client.compare(model, model, spec=UNTIMED_SPEC, out=output_directory)
    assert output_model.read_bytes() == b"user"


def test_download_replaces_inspection_but_not_user_file(client, server, model, tmp_path):
    files = {"model": ("m.onnx", model.read_bytes())}
    job_id = get_accepted_job_id(server.http.post("/v1/inspections", files=files))
    client.wait(job_id)
    inspection_path = tmp_path / "inspection.json"
    assert client.download(job_id, tmp_path) == [inspection_path]
    (tmp_path / MANIFEST_FILE).unlink()
    assert client.download(job_id, tmp_path) == [inspection_path]

    inspection_path.write_text("{}")
    with raises_input_error("bad_output"):
        client.download(job_id, tmp_path)
    assert inspection_path.read_text() == "{}"


def test_extract_model_archive_writes_only_model_and_external_data(tmp_path):
    expected_files = {"model.onnx": b"graph", "model.onnx.data": b"weights"}
    (tmp_path / "model.onnx").write_bytes(encode_zip(expected_files | {"unrelated": b""}))
    extract_model_archive(tmp_path / "model.onnx")
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == expected_files
