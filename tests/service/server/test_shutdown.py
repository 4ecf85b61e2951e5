import os
import signal
import sys

import pytest

from service.harness import has_exited, wait_until

pytestmark = pytest.mark.skipif(
    sys.platform != "linux", reason="only Linux kills a job with its worker"
)


@pytest.mark.local
@pytest.mark.parametrize(
    ("send_signal", "stop_signal", "expected_exit_status"),
    [
        pytest.param(os.killpg, signal.SIGINT, 0, id="sigint"),
        pytest.param(os.killpg, signal.SIGTERM, 0, id="sigterm"),
        pytest.param(os.kill, signal.SIGKILL, -signal.SIGKILL, id="sigkill"),
    ],
)
def test_shutdown_leaves_no_process_and_loses_no_job(
    start_server, send_signal, stop_signal, expected_exit_status
):
    server = start_server()
    interrupted_job_id = server.start_endless_job()
    queued_job_id = server.submit_job()
    descendants = server.list_descendants()
    # An open event stream must not block the shutdown.
    with server.http.stream("GET", f"/v1/jobs/{interrupted_job_id}/events"):
        send_signal(server.process.pid, stop_signal)
        assert server.process.wait(60) == expected_exit_status
    wait_until(lambda: all(map(has_exited, descendants)))
    assert server.list_scratch_files() == []
    log = server.read_log()
    assert all(" INFO " in line for line in log.splitlines()), log

    server = start_server()
    wait_until(lambda: server.get_job(interrupted_job_id)["attempt"] == 2)
    # Only the new server and its worker have a lock file.
    assert len(list((server.data_directory / "scratch").glob("*.lock"))) == 2
    server.http.post(f"/v1/jobs/{interrupted_job_id}/cancel").raise_for_status()
    assert server.wait_for_job(queued_job_id)["status"] == "succeeded"
