import json

import pytest

from service.harness import assert_is_optimized_tiny, run_command

pytestmark = pytest.mark.local


def test_jobs_commands_manage_jobs_on_server(server, model, tmp_path):
    def run_on_server(*arguments):
        result = run_command(*arguments, ONNXSMITH_SERVER=server.url)
        assert result.returncode == 0, result.stderr
        return result.stdout

    options = ("--json", "--name", "tiny", "--label", "branch=main", "--label", "commit=a=b")
    document = json.loads(run_on_server("optimize", model, "--out", tmp_path / "out", *options))
    assert document["error"] is None
    assert document["report"]["status"] == "verified"
    job = document["job"]
    assert job["status"] == "succeeded"
    assert job["labels"] == {"branch": "main", "commit": "a=b"}
    endless_job_id = server.start_endless_job()

    _header, row = run_on_server("jobs", "list", "--label", "branch=main").splitlines()
    assert row.split()[:2] == [job["id"], "succeeded"]
    assert job["summary"]["headline"] in run_on_server("jobs", "show", job["id"])

    run_on_server("jobs", "download", job["id"], "--out", tmp_path / "download")
    assert_is_optimized_tiny((tmp_path / "download/model.onnx").read_bytes())

    run_on_server("jobs", "cancel", endless_job_id)
    run_on_server("jobs", "delete", job["id"])
    statuses_by_id = {item["id"]: item["status"] for item in server.list_items("/v1/jobs")}
    assert statuses_by_id == {endless_job_id: "cancelled"}
