import onnx
import pytest

from onnxsmith_service import Client
from service.harness import (
    UNTIMED_SPEC,
    assert_is_optimized_tiny,
    make_padded_model,
    make_tiny_proto,
    write_sample_directory,
)

pytestmark = pytest.mark.local


@pytest.mark.parametrize("file_name", ['a "b"; é.onnx', "no-suffix"])
def test_submit_uploads_only_model_and_external_data(client, server, tmp_path, file_name):
    (tmp_path / "w").mkdir()
    (tmp_path / "private.txt").write_text("must not be uploaded")
    model_path = tmp_path / file_name
    onnx.save(make_tiny_proto(), model_path, "protobuf", save_as_external_data=True, location="w/0")
    client.optimize(model_path, spec=UNTIMED_SPEC, out=tmp_path / "out")
    assert_is_optimized_tiny((tmp_path / "out/model.onnx").read_bytes())
    (upload,) = server.list_items("/v1/models")
    expected_names = {f"{file_name.removesuffix('.onnx')}.onnx", "w/0"}
    assert {file["name"] for file in upload["files"]} == expected_names


def test_submit_skips_files_that_server_has(relay, model, tmp_path):
    model.write_bytes(make_padded_model(2_000_000))
    samples = write_sample_directory(tmp_path / "samples", 200)
    transfers = []
    with Client(relay.url, on_transfer=transfers.append) as client:
        first_job = client.submit(model, samples, UNTIMED_SPEC)
        assert transfers[-1].what == "Uploading"
        assert transfers[-1].done_bytes == transfers[-1].total_bytes > 2_000_000

        relay.sent_bytes = 0
        (samples / "0.npz").touch()
        renamed_model = model.rename(tmp_path / "renamed.onnx")
        second_job = client.submit(renamed_model, samples, UNTIMED_SPEC)
    assert relay.sent_bytes < 5000
    assert second_job.model_id == first_job.model_id
    assert second_job.dataset_id == first_job.dataset_id
    assert second_job.model_name == "renamed.onnx"
