from contextlib import closing

import pytest

from service.relay import Relay


@pytest.fixture
def relay(server):
    """A TCP proxy in front of `server`, for counting bytes and injecting faults."""
    with closing(Relay(server.port)) as relay:
        yield relay
