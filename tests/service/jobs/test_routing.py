from onnxsmith.schemas.registry import TARGETS
from service.harness import INVALID_MODEL, wait_until

# Workers detect a runtime from its package metadata, which this script hides.
HIDE_QNN_SCRIPT = """
from importlib.metadata import Distribution

original_from_name = Distribution.from_name
Distribution.from_name = lambda name: original_from_name(name.replace("qnn", "absent"))
"""


def test_job_is_routed_to_worker_with_its_runtime(start_server, start_worker, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(HIDE_QNN_SCRIPT)
    server = start_server(PYTHONPATH=tmp_path)
    metadata_directory = tmp_path / "extra/onnxruntime_qnn-1.dist-info"
    metadata_directory.mkdir(parents=True)
    (metadata_directory / "METADATA").write_text("Name: onnxruntime-qnn\nVersion: 1\n")
    qnn_worker = start_worker(PYTHONPATH=metadata_directory.parent)
    qnn_worker_id = qnn_worker.wait_for_log(r"(worker_\w+) is ready")[1]
    server.wait_for_log("is ready")
    targets = server.http.get("/v1/targets").json()
    worker_counts = {target["name"]: target["workers"] for target in targets}
    assert list(worker_counts) == list(TARGETS)
    assert worker_counts["qnn"] == 1
    assert worker_counts["cpu"] == 2

    running_job_id = server.start_endless_job(spec="target: qnn")
    queued_job_id = server.submit_job(INVALID_MODEL, spec="target: qnn")
    assert server.run_job()["worker_id"] != qnn_worker_id
    assert server.get_job(queued_job_id)["status"] == "queued"
    server.http.post(f"/v1/jobs/{running_job_id}/cancel")
    wait_until(lambda: server.get_job(queued_job_id)["worker_id"] == qnn_worker_id)
    assert server.get_job(running_job_id)["worker_id"] == qnn_worker_id
