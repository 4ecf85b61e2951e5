"""The data that a worker and a job process exchange."""

from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel, Field

from onnxsmith.common.progress import Progress
from onnxsmith.schemas.report import Summary
from onnxsmith_service.schemas.job import Failure, Job


@dataclass(frozen=True, kw_only=True)
class JobProcessConfig:
    job: Job
    # By the part names of `UPLOAD_PARTS`.
    input_paths: dict[str, Path]
    output_directory: Path
    temporary_directory: Path
    memory_limit_mb: int | None


class JobResult(BaseModel):
    """The result of an attempt. Its serialized fields are columns of `jobs`."""

    error: Failure | None = None
    # Set whenever reports were written, which includes a failed gate.
    summary: Summary | None = None
    # True after an external SIGKILL, as from the OOM killer, which another job may have caused.
    was_killed: bool = Field(default=False, exclude=True)


class JobMessage(BaseModel):
    """Sent as JSON, since the worker must not unpickle data from a process that ran an upload."""

    progress: Progress | None = None
    result: JobResult | None = None
