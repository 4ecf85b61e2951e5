"""Stored files, and uploads, which are content-addressed sets of files."""

import hashlib
import json
import os
import re
from collections.abc import Sequence
from datetime import datetime
from typing import Literal, NamedTuple

from pydantic import BaseModel, Field

from onnxsmith.common.errors import InputError
from onnxsmith_service.common.errors import ServiceErrorCode

UploadKind = Literal["model", "dataset"]


class UploadPart(NamedTuple):
    """A multipart part that contains files."""

    kind: UploadKind
    # The request field that refers to an existing upload instead.
    id_field: str


UPLOAD_PARTS = {
    "model": UploadPart("model", "model_id"),
    "candidate": UploadPart("model", "candidate_id"),
    "samples": UploadPart("dataset", "dataset_id"),
}
# Colons are allowed except on Windows, since PyTorch names weight files like "onnx::Conv_12".
_UNSAFE_CHARACTER = re.compile(r'[\x00-\x1f\x7f<>:"|?*]' if os.name == "nt" else r"[\x00-\x1f\x7f]")
_MAX_PATH_BYTES = 1000
_MAX_PATH_COMPONENT_BYTES = 255
_ID_DIGEST_LENGTH = 32


class StoredFile(BaseModel):
    name: str
    size_bytes: int
    sha256: str


class Upload(BaseModel):
    id: str
    name: str
    files: list[StoredFile]
    kept: bool = Field(
        description="False if it was sent with a job, and is deleted with the last job that uses it"
    )
    created_at: datetime


def compute_upload_id(kind: UploadKind, files: Sequence[StoredFile]) -> str:
    """Hash the contents and names of `files`. The name of a single-file model is excluded."""
    is_single_file_model = kind == "model" and len(files) == 1
    entries = sorted(("" if is_single_file_model else file.name, file.sha256) for file in files)
    digest = hashlib.sha256(json.dumps(entries).encode()).hexdigest()
    return f"{kind}_{digest[:_ID_DIGEST_LENGTH]}"


def get_upload_name(file_names: Sequence[str]) -> str:
    """Return the first of `file_names` that ends in `.onnx`, or else the first one."""
    return next((name for name in file_names if name.lower().endswith(".onnx")), file_names[0])


def format_file_part_hint(part_name: str) -> str:
    return f"Send it as a file part, as in: curl -F {part_name}=@FILE"


def sanitize_file_name(raw_name: str, default_name: str) -> str:
    """Convert `raw_name` to a relative path that cannot escape its base directory.

    Subdirectories are preserved, since external weights may be in one.
    """
    raw_components = re.split(r"[/\\]", _UNSAFE_CHARACTER.sub("_", raw_name))
    components = [component for component in raw_components if component.strip(". ")]
    components = components or [default_name]
    name = "/".join(components)
    max_component_bytes = max(len(component.encode()) for component in components)
    if len(name.encode()) > _MAX_PATH_BYTES or max_component_bytes > _MAX_PATH_COMPONENT_BYTES:
        message = (
            f"The file name '{name[:40]}...' is too long: the limits are {_MAX_PATH_BYTES:,} bytes "
            f"per path and {_MAX_PATH_COMPONENT_BYTES} bytes per path component."
        )
        raise InputError(ServiceErrorCode.BAD_REQUEST, message, "Rename the file.")
    return name
