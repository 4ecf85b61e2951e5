"""The scratch directory of each process.

A file lock, not the lease, marks a directory as in use: a worker whose heartbeat is only delayed,
as after a system suspend, must keep its files.
"""

import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

# The data directory may be a user's directory, with unrelated content in `scratch`.
_PROCESS_ID_PATTERN = re.compile(r"(server|worker)_[0-9a-f]{16}")


def _get_lock_path(directory: Path) -> Path:
    return directory.with_suffix(".lock")


def _delete_directory(directory: Path) -> None:
    shutil.rmtree(directory, ignore_errors=True)
    with suppress(OSError):
        _get_lock_path(directory).unlink()


@contextmanager
def create_locked_directory(directory: Path) -> Iterator[Path]:
    """Create and lock `directory`, and delete it when the block exits."""
    directory.parent.mkdir(exist_ok=True)
    try:
        with FileLock(_get_lock_path(directory)):
            directory.mkdir()
            yield directory
    finally:
        _delete_directory(directory)


def touch_lock_file(directory: Path) -> None:
    """Update the lock file's modification time, which a worker container's health check reads."""
    _get_lock_path(directory).touch()


def delete_orphaned_directories(root_directory: Path) -> list[str]:
    """Delete the scratch directories of killed processes, and return those processes' ids."""
    orphaned_directories = []
    for path in root_directory.iterdir():
        if not (path.is_dir() and _PROCESS_ID_PATTERN.fullmatch(path.name)):
            continue
        with suppress(Timeout), FileLock(_get_lock_path(path)).acquire(blocking=False):
            orphaned_directories.append(path)
    for directory in orphaned_directories:
        _delete_directory(directory)
    return [directory.name for directory in orphaned_directories]
