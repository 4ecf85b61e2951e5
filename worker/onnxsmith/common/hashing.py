"""Digests of files."""

import hashlib
from collections.abc import Iterable
from pathlib import Path


def compute_sha256(paths: Iterable[Path]) -> str:
    """Return the SHA-256 of the concatenated contents of `paths`."""
    digest = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            hashlib.file_digest(file, lambda: digest)
    return digest.hexdigest()
