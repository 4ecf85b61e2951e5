import time
from contextlib import closing

import pytest

from onnxsmith import InputError, OnnxsmithError
from onnxsmith_service import Client
from onnxsmith_service.client.transport import TransientError, Transport
from service.backends import find_free_ports
from service.harness import UNTIMED_SPEC, WEIGHTS, assert_is_optimized_tiny, make_padded_model
from worker.assertions import raises_input_error

pytestmark = pytest.mark.local


@pytest.fixture
def closed_port_url():
    return f"http://127.0.0.1:{find_free_ports(1)[0]}"


def test_retries_create_one_job_when_responses_are_lost_or_corrupt(relay, server, model, tmp_path):
    model.write_bytes(make_padded_model(200_000))
    # Drop the submission's response and the first event, and corrupt the downloaded model.
    relay.replacements = {b"202 Accepted": None, b"data:": None, WEIGHTS.tobytes()[:8]: bytes(8)}
    with Client(relay.url) as client:
        blocking_job_id = server.start_endless_job()
        # U+2028 ends a line in `str.splitlines`, but not in an event stream.
        job = client.submit(model, spec=UNTIMED_SPEC, labels={"a": "b\u2028c"})
        client.finish(job, tmp_path / "out", lambda _: client.cancel(blocking_job_id))
    assert relay.replacements == {}
    assert [item["id"] for item in server.list_items("/v1/jobs")] == [job.id, blocking_job_id]
    assert_is_optimized_tiny((tmp_path / "out/model.onnx").read_bytes())


def test_retry_timeout_counts_from_first_failure(closed_port_url):
    timeout_s = 0.05
    attempt_count = 0

    def fail_slowly_once():
        nonlocal attempt_count
        attempt_count += 1
        if attempt_count == 1:
            time.sleep(2 * timeout_s)
            raise TransientError("unreachable", "message", "hint")
        return attempt_count

    with closing(Transport(closed_port_url, "", retry_timeout_s=timeout_s)) as transport:
        assert transport.call_with_retries(fail_slowly_once) == 2


def test_request_raises_unreachable_when_port_is_closed(closed_port_url):
    with Client(closed_port_url, patience_s=0.2) as client, pytest.raises(OnnxsmithError) as raised:
        client.job("any")
    assert raised.value.code == "unreachable"


def test_request_raises_bad_answer_when_server_is_not_onnxsmith(receiver):
    with Client(receiver.url) as client, pytest.raises(OnnxsmithError) as raised:
        client.job("any")
    assert raised.value.code == "bad_answer"
    assert "501" in raised.value.message


def test_client_rejects_url_without_scheme():
    with raises_input_error("bad_setting"):
        Client("localhost:8000")


@pytest.mark.parametrize("api_key", ["osk_wrong\n", "osk_wröng"])
def test_client_rejects_invalid_api_key_without_printing_it(server, api_key):
    with pytest.raises(InputError) as raised, Client(server.url, api_key) as client:
        client.job("any")
    assert raised.value.code == "unauthorized"
    assert api_key.strip() not in str(raised.value)
