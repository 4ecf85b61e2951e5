"""Sign-in sessions, and the migration that adds their table."""

from datetime import timedelta
from hashlib import sha256
from pathlib import Path

import alembic.command
import alembic.config
import pytest

from onnxsmith_service.common.settings import Settings
from onnxsmith_service.storage import Store, database, keys, sessions, tables
from service.harness import assert_problem, create_bearer_headers, wait_until

API_KEY = "osk_old"
API_KEY_ID = "key_old"


@pytest.fixture
def store(backend):
    """A store that was migrated from revision 2, in which `API_KEY` was created."""
    store = Store(Settings(data=backend.choose_data_directory(), database_url=backend.database_url))
    with store.database.begin() as connection:
        config = alembic.config.Config(attributes={"connection": connection})
        script_directory = Path(database.__file__).with_name("migrations")
        config.set_main_option("script_location", str(script_directory))
        alembic.command.upgrade(config, "2")
        row = {"id": API_KEY_ID, "project": "vision", "sha256": hash_secret(API_KEY)}
        connection.execute(tables.api_keys.insert().values(row))
    database.migrate_database(store.database)
    yield store
    store.database.dispose()


def hash_secret(secret):
    return sha256(secret.encode()).hexdigest()


def read_token_hashes(store):
    with store.database.connect() as connection:
        return {row.token_sha256 for row in connection.execute(tables.sessions.select())}


def test_session_ends_on_expiry_or_revocation_and_is_deleted(store, monkeypatch):
    revoked_key = keys.create_key(store, "speech")
    valid_token = sessions.create_session(store, API_KEY)
    revoked_token = sessions.create_session(store, revoked_key)
    assert sessions.find_session_project(store, revoked_token) == "speech"
    keys.revoke_key(store, revoked_key)
    assert sessions.create_session(store, revoked_key) is None
    monkeypatch.setattr(sessions, "SESSION_LIFETIME", timedelta(seconds=-1))
    expired_token = sessions.create_session(store, API_KEY)

    tokens = [valid_token, revoked_token, expired_token]
    projects = [sessions.find_session_project(store, token) for token in tokens]
    assert projects == ["vision", None, None]
    assert read_token_hashes(store) == {hash_secret(token) for token in tokens}
    sessions.delete_invalid_sessions(store)
    assert read_token_hashes(store) == {hash_secret(valid_token)}


def test_sign_out_ends_only_its_own_session(store, start_server, monkeypatch):
    monkeypatch.setattr(sessions, "SESSION_LIFETIME", timedelta(seconds=-1))
    sessions.create_session(store, API_KEY)
    server = start_server(workers=0, ONNXSMITH_REQUIRE_KEY="true")
    wait_until(lambda: not read_token_hashes(store))

    def send_request(method, path, token, **options):
        server.http.cookies.clear()
        headers = {"cookie": f"onnxsmith_key={token}"}
        return server.http.request(method, path, headers=headers, **options)

    def sign_in(previous_token=""):
        response = send_request("POST", "/sign-in", previous_token, data={"key": API_KEY})
        assert API_KEY not in str(response.headers)
        return response.cookies["onnxsmith_key"]

    signed_out_token = sign_in()
    replaced_token = sign_in()
    current_token = sign_in(replaced_token)
    assert send_request("GET", "/v1/jobs", signed_out_token).status_code == 200
    send_request("POST", "/sign-out", signed_out_token)
    for token in (signed_out_token, replaced_token, API_KEY, hash_secret(current_token)):
        assert_problem(send_request("GET", "/v1/jobs", token), 401)
    assert_problem(server.http.get("/v1/jobs", headers=create_bearer_headers(current_token)), 401)
    assert send_request("GET", "/v1/jobs", current_token).status_code == 200
    keys.revoke_key(store, API_KEY_ID)
    assert_problem(send_request("GET", "/v1/jobs", current_token), 401)
