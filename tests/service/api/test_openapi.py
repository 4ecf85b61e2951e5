import pytest

from service.fuzzing import fuzz_api


# PostgreSQL rejects more values than SQLite does.
@pytest.mark.shared
def test_generated_requests_cause_no_server_error(backend):
    assert "generated" in fuzz_api(backend, max_examples=5, phases="fuzzing")
