import pytest

from onnxsmith.schemas.registry import TARGETS

pytestmark = pytest.mark.local


def test_targets_endpoint_lists_registered_targets(server):
    assert [target["name"] for target in server.http.get("/v1/targets").json()] == list(TARGETS)


def test_health_endpoints_report_ready_with_active_worker(server):
    assert server.http.get("/healthz").json() == {"status": "ok"}
    assert server.http.get("/readyz").json() == {"status": "ready", "workers": 1}
