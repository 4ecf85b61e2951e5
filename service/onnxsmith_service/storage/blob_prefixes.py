"""Tracks every key prefix in the blob store, so that no blob is orphaned.

A prefix is recorded before its first blob is written, and marked as referenced in the transaction
that makes a row refer to it. A prefix that is unreferenced and has no live writer is deleted.
Prefixes are random, so a deletion never races with a later upload of the same content.
"""

import logging
from collections.abc import Collection
from uuid import uuid4

import sqlalchemy as sa

from onnxsmith_service.common.errors import get_first_line
from onnxsmith_service.storage.blobs import BlobStore
from onnxsmith_service.storage.tables import blob_prefixes, select_live_process_ids

logger = logging.getLogger(__name__)

_DELETION_BATCH_SIZE = 1000


class ReservationLostError(Exception):
    """This process's lease expired, and another process deleted a prefix that it had reserved."""


class BlobPrefixRegistry:
    def __init__(self, database: sa.Engine, blobs: BlobStore, process_id: str) -> None:
        self._database = database
        self._blobs = blobs
        self._process_id = process_id
        self._pending_deletions: set[str] = set()

    def reserve_prefix(self) -> str:
        """Return a new prefix to write under. Always pass it to `delete_unreferenced` later."""
        prefix = uuid4().hex
        insert = blob_prefixes.insert().values(name=prefix, writer_process_id=self._process_id)
        with self._database.begin() as connection:
            connection.execute(insert)
        return prefix

    def mark_referenced(self, connection: sa.Connection, prefix: str) -> None:
        """Retain the reserved `prefix`. Raises `ReservationLostError` if it is not reserved."""
        update = (
            blob_prefixes.update()
            .filter_by(name=prefix, writer_process_id=self._process_id)
            .values(is_referenced=True, writer_process_id=None)
        )
        if not connection.execute(update).rowcount:
            raise ReservationLostError(prefix)

    def mark_unreferenced(self, connection: sa.Connection, prefix: str) -> None:
        """Release `prefix`. After the commit, `delete_unreferenced` deletes it immediately."""
        connection.execute(
            blob_prefixes.update().filter_by(name=prefix).values(is_referenced=False)
        )

    def delete_unreferenced(self, prefixes: Collection[str]) -> None:
        """Delete the unreferenced ones of `prefixes`, or leave them to `retry_deletions`."""
        if not prefixes:
            return
        try:
            self._delete_if_unreferenced(prefixes)
        except Exception as error:
            logger.warning("Deleting unreferenced blobs will be retried: %s", get_first_line(error))
            self._pending_deletions.update(prefixes)

    def delete_orphaned(self) -> None:
        """Delete the unreferenced prefixes that have no live writer."""
        writer_id = blob_prefixes.c.writer_process_id
        has_no_live_writer = writer_id.is_(None) | writer_id.not_in(select_live_process_ids())
        is_orphaned = sa.not_(blob_prefixes.c.is_referenced) & has_no_live_writer
        with self._database.connect() as connection:
            prefixes = connection.scalars(sa.select(blob_prefixes.c.name).where(is_orphaned)).all()
        if prefixes:
            # Revoke the reservations first, so that a writer that resumes cannot reference them.
            revoke = (
                blob_prefixes.update()
                .where(blob_prefixes.c.name.in_(prefixes[:_DELETION_BATCH_SIZE]), is_orphaned)
                .values(writer_process_id=None)
                .returning(blob_prefixes.c.name)
            )
            with self._database.begin() as connection:
                self._pending_deletions.update(connection.scalars(revoke))
        self.retry_deletions()

    def retry_deletions(self) -> None:
        if prefixes := list(self._pending_deletions):
            self._delete_if_unreferenced(prefixes)
            self._pending_deletions.difference_update(prefixes)

    def _delete_if_unreferenced(self, prefixes: Collection[str]) -> None:
        # Query the database, since a commit can succeed although its acknowledgment is lost.
        query = sa.select(blob_prefixes.c.name).where(
            blob_prefixes.c.name.in_(prefixes), blob_prefixes.c.is_referenced
        )
        with self._database.connect() as connection:
            unreferenced_prefixes = set(prefixes).difference(connection.scalars(query))
        if not unreferenced_prefixes:
            return
        for prefix in unreferenced_prefixes:
            self._blobs.delete_prefix(prefix)
        delete = blob_prefixes.delete().where(blob_prefixes.c.name.in_(unreferenced_prefixes))
        with self._database.begin() as connection:
            connection.execute(delete)
