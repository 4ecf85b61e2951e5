"""A rename in Python must not change a released name."""

import json

import pytest

from service.public_names import SNAPSHOT_PATH, collect_public_names

SNAPSHOT = json.loads(SNAPSHOT_PATH.read_text(encoding="utf-8"))


@pytest.fixture(scope="module")
def public_names():
    return collect_public_names()


@pytest.mark.parametrize("surface", SNAPSHOT)
def test_public_names_match_snapshot(public_names, surface):
    assert public_names[surface] == SNAPSHOT[surface]
