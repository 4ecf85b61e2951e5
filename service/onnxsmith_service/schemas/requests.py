"""What a caller sends to start a job: a JSON body, or the text fields of a form."""

import json
from typing import Annotated, Any, Self

from pydantic import Field, field_validator

from onnxsmith_service.schemas.fields import LABEL_NAME, Id, Line, RequestModel
from onnxsmith_service.schemas.job import Baseline, Tolerances
from onnxsmith_service.schemas.webhook import Secret, Url

_LabelName = Annotated[str, Field(pattern=rf"^{LABEL_NAME}$")]


class BaselineRequest(Tolerances):
    job: Line = Field(
        description="A job's id, or a label as NAME=VALUE for the newest job that succeeded with "
        "that label and this job's name"
    )

    @classmethod
    def from_baseline(cls, baseline: Baseline) -> Self:
        return cls(job=baseline.job_id, **baseline.tolerances.model_dump(exclude_defaults=True))


class _Run(RequestModel):
    spec: dict[str, Any] | None = None
    reuse: bool = Field(True, description="Whether an identical earlier job's result will do")


class _Named(_Run):
    name: Line | None = None
    labels: dict[_LabelName, Line] = Field({}, max_length=32)

    @field_validator("labels", mode="before")
    @classmethod
    def _from_pairs(cls, given: Any) -> Any:
        if not isinstance(given, list):
            return given
        labels: dict[str, str] = {}
        for name, sign, value in (str(pair).partition("=") for pair in given):
            if not sign or name in labels:
                raise ValueError(f"'{name}' must be given once, as {name}=VALUE")
            labels[name] = value
        return labels


class RerunRequest(_Named):
    """Each field that is given replaces the earlier job's."""


class InspectionRequest(_Run):
    model_id: Id | None = None
    model_name: Line | None = Field(None, description="By default the name it was uploaded under")
    dataset_id: Id | None = None


class _Announced(_Named, InspectionRequest):
    webhook_url: Url | None = Field(None, description="Told of this job's end")
    webhook_secret: Secret | None = Field(None, description="Signs it; by default a new one")


class ComparisonRequest(_Announced):
    candidate_id: Id | None = None
    candidate_name: Line | None = None


class JobRequest(_Announced):
    baseline: BaselineRequest | None = None

    @field_validator("baseline", mode="before")
    @classmethod
    def _from_text(cls, given: Any) -> Any:
        if not isinstance(given, str):
            return given
        return json.loads(given) if given.lstrip().startswith("{") else {"job": given}
