"""Create a trigram index on the search text of jobs."""

import logging

import sqlalchemy as sa
from alembic import op

revision = "2"
down_revision = "1"

_SQLITE_STATEMENTS = (
    """CREATE VIRTUAL TABLE jobs_by_trigram USING fts5(
        search, content=jobs, content_rowid=number, detail=none, columnsize=0,
        tokenize='trigram case_sensitive 1')""",
    "INSERT INTO jobs_by_trigram(jobs_by_trigram) VALUES ('rebuild')",
    """CREATE TRIGGER index_job AFTER INSERT ON jobs BEGIN
        INSERT INTO jobs_by_trigram(rowid, search) VALUES (new.number, new.search);
    END""",
    """CREATE TRIGGER forget_job AFTER DELETE ON jobs BEGIN
        INSERT INTO jobs_by_trigram(jobs_by_trigram, rowid, search)
        VALUES ('delete', old.number, old.search);
    END""",
)
_POSTGRESQL_STATEMENTS = (
    "CREATE EXTENSION IF NOT EXISTS pg_trgm",
    "CREATE INDEX jobs_by_trigram ON jobs USING gin (search gin_trgm_ops) WITH (fastupdate = off)",
)


def upgrade() -> None:
    connection = op.get_bind()
    if connection.dialect.name == "sqlite":
        for statement in _SQLITE_STATEMENTS:
            connection.exec_driver_sql(statement)
        return
    try:
        with connection.begin_nested():
            for statement in _POSTGRESQL_STATEMENTS:
                connection.exec_driver_sql(statement)
    except sa.exc.DBAPIError as error:
        # Some hosts forbid extensions, and a search returns the same jobs without the index.
        message = "Text search will scan every job, as pg_trgm cannot be used: %s"
        logging.getLogger("onnxsmith_service").warning(message, error.orig)
