from hashlib import sha256

from onnxsmith.schemas.report import Report
from service.harness import (
    FAILING_GATE_SPEC,
    INVALID_MODEL,
    assert_is_optimized_tiny,
    assert_problem,
    get_accepted_job_id,
    make_tiny_sample,
)


def test_succeeded_job_serves_model_and_reports(server):
    submission_response = server.post_job(samples=make_tiny_sample(0), spec="{}")
    job = server.wait_for_job(get_accepted_job_id(submission_response))
    assert job["status"] == "succeeded"
    assert job["error"] is None
    assert job["progress"]["fraction"] == 1

    job_url = submission_response.headers["location"]
    model_response = server.http.get(f"{job_url}/model")
    assert_is_optimized_tiny(model_response.content)
    assert 'filename="tiny.optimized.onnx"' in model_response.headers["content-disposition"]
    assert sha256(model_response.content).hexdigest() == job["files"]["model"]["sha256"]

    report = Report.model_validate_json(server.http.get(f"{job_url}/report").content)
    assert report.original.name == "tiny.onnx"
    assert not report.samples.generated
    assert job["summary"] == report.summary.model_dump()

    html_response = server.http.get(f"{job_url}/report.html")
    assert html_response.headers["content-type"].startswith("text/html")
    assert html_response.headers["content-security-policy"].startswith("sandbox")
    assert "tiny.onnx" in html_response.text
    assert server.list_scratch_files() == []


def test_job_serves_error_instead_of_results_when_model_is_invalid(server):
    job = server.run_job(INVALID_MODEL, file_name="notes.onnx")
    assert job["status"] == "failed"
    assert "notes.onnx" in job["error"]["message"]
    assert str(server.data_directory) not in job["error"]["message"]
    for result_name in ("model", "report"):
        problem = assert_problem(server.http.get(f"/v1/jobs/{job['id']}/{result_name}"), 409)
        assert problem["hint"] == job["error"]["hint"]


def test_job_serves_report_but_no_model_when_gate_fails(server):
    job = server.run_job(spec=FAILING_GATE_SPEC)
    assert job["status"] == "failed"
    assert job["error"]["code"] == "gate_missed"
    assert server.http.get(f"/v1/jobs/{job['id']}/report").json()["status"] == "gate_missed"
    assert_problem(server.http.get(f"/v1/jobs/{job['id']}/model"), 409)
