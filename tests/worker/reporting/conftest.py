import pytest

from worker.reporting.reports import make_int8_report


@pytest.fixture(scope="session")
def shared_report(tmp_path_factory):
    """An INT8 job's report, which tests must not modify."""
    return make_int8_report(tmp_path_factory.mktemp("job"))


@pytest.fixture
def report(shared_report):
    return shared_report.model_copy(deep=True)
