"""Sign-in sessions. The browser holds a random token, and the database only its hash."""

import secrets
from datetime import timedelta

import sqlalchemy as sa

from onnxsmith_service.storage import Store
from onnxsmith_service.storage.keys import hash_secret, match_active_key
from onnxsmith_service.storage.tables import api_keys, get_utc_now, sessions

SESSION_LIFETIME = timedelta(days=30)
_TOKEN_RANDOM_BYTES = 32


def create_session(store: Store, api_key: str) -> str | None:
    """Return a new session's token, or None if `api_key` is unknown or revoked."""
    token = secrets.token_urlsafe(_TOKEN_RANDOM_BYTES)
    with store.database.begin() as connection:
        api_key_id = connection.scalar(sa.select(api_keys.c.id).where(match_active_key(api_key)))
        if api_key_id is None:
            return None
        insert = sessions.insert().values(
            token_sha256=hash_secret(token),
            api_key_id=api_key_id,
            expires_at=get_utc_now() + SESSION_LIFETIME,
        )
        connection.execute(insert)
    return token


def find_session_project(store: Store, token: str) -> str | None:
    """Return the session's project, or None if it is unknown, expired or has a revoked key."""
    query = sa.select(api_keys.c.project).join_from(sessions, api_keys)
    query = query.where(
        sessions.c.token_sha256 == hash_secret(token),
        sessions.c.expires_at > get_utc_now(),
        api_keys.c.revoked_at.is_(None),
    )
    with store.database.connect() as connection:
        project: str | None = connection.scalar(query)
    return project


def delete_session(store: Store, token: str) -> None:
    with store.database.begin() as connection:
        connection.execute(sessions.delete().where(sessions.c.token_sha256 == hash_secret(token)))


def delete_invalid_sessions(store: Store) -> None:
    """Delete the sessions that have expired or whose API key is revoked."""
    revoked_key_ids = sa.select(api_keys.c.id).where(api_keys.c.revoked_at.is_not(None))
    is_invalid = (sessions.c.expires_at <= get_utc_now()) | sessions.c.api_key_id.in_(
        revoked_key_ids
    )
    with store.database.begin() as connection:
        connection.execute(sessions.delete().where(is_invalid))
