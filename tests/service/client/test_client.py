import pytest

import onnxsmith
from onnxsmith import GateError
from service.harness import (
    UNTIMED_SPEC,
    assert_is_optimized_tiny,
    make_scaled_model,
    write_sample_directory,
)
from worker.assertions import raises_input_error

pytestmark = pytest.mark.local


def list_file_names(directory):
    return {path.name for path in directory.iterdir()}


def test_optimize_matches_library(client, model, tmp_path):
    samples = write_sample_directory(tmp_path / "my samples")
    (samples / ".DS_Store").write_bytes(b"not a sample")
    (samples / "0.npz").rename(samples / f'é "{"long" * 40}".npz')
    progress_updates = []

    expected = onnxsmith.optimize(model, samples, UNTIMED_SPEC, out=tmp_path / "local")
    actual = client.optimize(
        model, samples, UNTIMED_SPEC, out=tmp_path / "remote", on_progress=progress_updates.append
    )

    timing_fields = {"stage_seconds"}
    assert actual.model_dump(exclude=timing_fields) == expected.model_dump(exclude=timing_fields)
    assert list_file_names(tmp_path / "remote") == list_file_names(tmp_path / "local")
    assert_is_optimized_tiny((tmp_path / "remote/model.onnx").read_bytes())
    assert progress_updates[-1].stage == "done"


def test_optimize_raises_gate_error_and_removes_earlier_model(client, model, tmp_path):
    output_directory = tmp_path / "out"
    client.optimize(model, spec=UNTIMED_SPEC, out=output_directory)
    with pytest.raises(GateError) as raised:
        client.optimize(model, spec="require: {max_size_mb: 0.00001}", out=output_directory)
    assert raised.value.report.status == "gate_missed"
    assert not (output_directory / "model.onnx").exists()


def test_optimize_raises_input_error_when_model_is_not_onnx(client, model, tmp_path):
    model.write_bytes(b"not a model")
    with raises_input_error("not_onnx"):
        client.optimize(model, out=tmp_path / "out")


def test_submit_rejects_label_without_value(client, model):
    with pytest.raises(onnxsmith.InputError, match="main=VALUE"):
        client.submit(model, labels=["main"])


def test_delete_rejects_id_that_is_path(client):
    with raises_input_error("not_found"):
        client.delete("../models")


def test_compare_raises_gate_error_when_budget_is_violated(client, model, tmp_path):
    candidate = tmp_path / "candidate.onnx"
    candidate.write_bytes(make_scaled_model(2))
    with pytest.raises(GateError) as raised:
        client.compare(model, candidate, spec=UNTIMED_SPEC, out=tmp_path / "out")
    assert [gate.name for gate in raised.value.report.gates if not gate.passed] == ["budget"]
    (job,) = client.jobs()
    assert raised.value.message == job.error.message


def test_inspect_matches_library(client, model):
    assert client.inspect(model) == onnxsmith.inspect(model)


def test_jobs_iterates_over_pages(client, model):
    first_job = client.wait(client.submit(model, spec=UNTIMED_SPEC).id)
    # More than the default page size of 50.
    labeled_ids = [client.submit(model, spec=UNTIMED_SPEC, labels={"n": "1"}).id for _ in range(52)]
    assert [job.id for job in client.jobs()] == [*reversed(labeled_ids), first_job.id]
    for job in client.jobs(labels={"n": "1"}):
        client.delete(job.id)
    assert [job.id for job in client.jobs()] == [first_job.id]
