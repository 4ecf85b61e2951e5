"""Submission of optimizations, comparisons, inspections and reruns."""

import numpy as np
import onnx
import pytest

from service.harness import (
    UNTIMED_SPEC,
    assert_is_optimized_tiny,
    assert_problem,
    encode_npz,
    encode_zip,
    get_accepted_job_id,
    make_scaled_model,
    make_tiny_model,
    make_tiny_proto,
    make_tiny_sample,
)


def run_comparison(server, candidate_model):
    files = {"model": ("a.onnx", make_tiny_model()), "candidate": ("b.onnx", candidate_model)}
    response = server.http.post("/v1/comparisons", files=files, data={"spec": UNTIMED_SPEC})
    return server.wait_for_job(get_accepted_job_id(response))


def test_optimization_accepts_multiple_sample_parts_and_spec_file(server):
    parts = [("samples", (f"{seed}.npz", make_tiny_sample(seed))) for seed in range(12)]
    parts.append(("model", ("tiny.onnx", make_tiny_model())))
    parts.append(("spec", ("spec.yaml", "precision: fp16\nmeasure_latency: false")))
    job_id = get_accepted_job_id(server.http.post("/v1/jobs", files=parts, params={"wait": 60}))
    report = server.http.get(f"/v1/jobs/{job_id}/report").json()
    assert report["spec"]["precision"] == "fp16"
    assert report["samples"]["search"] + report["samples"]["held_out"] == 12


@pytest.mark.parametrize("as_zip", [False, True])
@pytest.mark.parametrize("location", ["tiny.onnx.data", "weights/onnx::MatMul_1"])
def test_optimization_accepts_external_data_as_zip_or_parts(server, tmp_path, as_zip, location):
    (tmp_path / "weights").mkdir()
    model_path = tmp_path / "tiny.onnx"
    onnx.save(make_tiny_proto(), model_path, save_as_external_data=True, location=location)
    files = {name: (tmp_path / name).read_bytes() for name in (location, model_path.name)}
    if as_zip:
        files = {"m.zip": encode_zip(files)}
    parts = [("model", (name, content)) for name, content in files.items()]
    response = server.http.post("/v1/jobs", files=parts, data={"spec": UNTIMED_SPEC})
    job = server.wait_for_job(get_accepted_job_id(response))
    assert job["model_name"] == ("m.zip" if as_zip else "tiny.onnx")
    assert_is_optimized_tiny(server.http.get(f"/v1/jobs/{job['id']}/model").content)


@pytest.mark.parametrize(
    ("file_name", "expected_name"),
    [
        ("../../up.onnx", "up.onnx"),
        ("/root.onnx", "root.onnx"),
        ("..\\back.onnx", "back.onnx"),
        ("..", "model"),
        ("modèle 模型.onnx", "modèle 模型.onnx"),
    ],
)
def test_optimization_removes_path_traversal_from_file_name(server, file_name, expected_name):
    job = server.run_job(file_name=file_name)
    assert job["status"] == "succeeded"
    assert job["model_name"] == expected_name
    assert server.http.get(f"/v1/jobs/{job['id']}/model").status_code == 200


def test_comparison_serves_reports_whether_or_not_budget_is_met(server):
    passed_job = run_comparison(server, make_tiny_model())
    assert passed_job["kind"] == "comparison"
    assert passed_job["status"] == "succeeded"
    for name, media_type in (("report.md", "text/markdown"), ("report.xml", "application/xml")):
        response = server.http.get(f"/v1/jobs/{passed_job['id']}/{name}").raise_for_status()
        assert response.headers["content-type"].startswith(media_type)
    assert_problem(server.http.get(f"/v1/jobs/{passed_job['id']}/model"), 409)

    failed_job = run_comparison(server, make_scaled_model(1.1))
    assert failed_job["error"]["code"] == "gate_missed"
    report = server.http.get(f"/v1/jobs/{failed_job['id']}/report").json()
    assert report["original"]["name"] == "a.onnx"
    assert report["optimized"]["name"] == "b.onnx"
    assert report["accuracy"]["sqnr_db"] < 25


def test_comparison_is_rejected_without_candidate(server):
    upload = server.http.post("/v1/models", files={"model": ("a.onnx", make_tiny_model())}).json()
    response = server.http.post("/v1/comparisons", json={"model_id": upload["id"]})
    assert "'candidate'" in assert_problem(response, 422)["detail"]


def test_inspection_runs_when_job_queue_is_full(server):
    running_job_id = server.start_endless_job()
    queued_job_ids = [server.submit_job() for _ in range(10)]
    response = server.post_job()
    assert assert_problem(response, 429)["code"] == "queue_full"
    assert response.headers["retry-after"] == "5"

    files = {
        "model": ("m.onnx", make_tiny_model()),
        "samples": ("a.npz", encode_npz(x=np.zeros((4, 31)))),
    }
    job = server.http.post("/v1/inspections", files=files, params={"wait": 60}).json()
    inspection = server.http.get(f"/v1/jobs/{job['id']}/inspection").json()
    assert inspection["model"]["operators"]["MatMul"] == 1
    assert "a.npz" in inspection["samples"]["error"]["message"]

    listed_ids = [item["id"] for item in server.list_items("/v1/jobs")]
    assert listed_ids == [*reversed(queued_job_ids), running_job_id]
    queue = server.http.get("/v1/queue").json()
    assert queue["queued"] == 10
    assert queue["running"] == 1
    assert queue["workers"][0]["job_id"] == running_job_id


@pytest.mark.local
def test_rerun_inherits_fields_that_it_does_not_override(server):
    original_job = server.run_job(samples=make_tiny_sample(0), job_name="tiny", labels="a=b")
    body = {"spec": {"target": "cpu"}}
    response = server.http.post(f"/v1/jobs/{original_job['id']}/rerun", json=body)
    rerun_job = server.wait_for_job(get_accepted_job_id(response))
    assert rerun_job["status"] == "succeeded"
    assert rerun_job["spec"] == {"target": "cpu"}
    for field in ("name", "labels", "model_name", "model_id", "dataset_id"):
        assert rerun_job[field] == original_job[field]
    stages = [step["stage"] for step in server.http.get(f"/v1/jobs/{rerun_job['id']}/log").json()]
    assert stages.index("load") < stages.index("verify")
