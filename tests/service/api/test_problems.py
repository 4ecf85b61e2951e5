import pytest

from service.harness import assert_problem

pytestmark = pytest.mark.local


@pytest.mark.parametrize(
    ("method", "url", "expected_status"),
    [
        ("GET", "/v1/nothing", 404),
        ("PUT", "/v1/jobs", 405),
        ("GET", "/v1/jobs/absent", 404),
        ("GET", "/v1/jobs/absent/events", 404),
        ("GET", "/v1/jobs/absent/model", 404),
        ("POST", "/v1/jobs/absent/cancel", 404),
        ("DELETE", "/v1/jobs/absent", 404),
        ("DELETE", "/v1/datasets/absent", 404),
        ("GET", "/v1/jobs/%00", 422),
        ("GET", "/v1/jobs/absent?wait=nan", 422),
        ("GET", "/v1/jobs?status=done", 422),
        ("GET", "/v1/jobs?limit=0", 422),
        ("GET", "/v1/jobs?cursor=99999999999999999999", 422),
    ],
)
def test_error_response_is_problem_document(server, method, url, expected_status):
    assert_problem(server.http.request(method, url), expected_status)


def test_database_error_is_logged_but_not_returned(start_server):
    server = start_server(workers=0)
    server.backend.execute_sql("DROP TABLE jobs")
    assert "table" not in str(assert_problem(server.post_job(), 503))
    server.wait_for_log("no such table: jobs")
    assert server.list_blobs() == []
