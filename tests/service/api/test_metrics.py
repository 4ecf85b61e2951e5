import pytest
from prometheus_client.parser import text_string_to_metric_families


def read_metrics(server):
    """Return the values by metric name, without its prefix, and label values."""
    return {
        (sample.name.removeprefix("onnxsmith_"), *sample.labels.values()): sample.value
        for family in text_string_to_metric_families(server.http.get("/metrics").text)
        for sample in family.samples
    }


def test_metrics_count_jobs_workers_and_requests(server):
    server.run_job()
    server.start_endless_job()
    server.submit_job()
    metrics = read_metrics(server)
    for status in ("succeeded", "running", "queued"):
        assert metrics["jobs", status] == 1
    assert metrics["workers", "busy"] == 1
    assert metrics["workers", "idle"] == 0
    assert metrics["oldest_queued_seconds",] > 0
    assert metrics["http_request_seconds_count", "submit_optimization", "202"] >= 3


@pytest.mark.local
def test_request_metric_is_labeled_with_operation_id(server):
    server.http.get("/v1/models").raise_for_status()
    assert 'call="list_models"' in server.http.get("/metrics").text
