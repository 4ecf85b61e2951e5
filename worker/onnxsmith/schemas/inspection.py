"""The result of inspecting a model and its samples."""

from pydantic import BaseModel, Field

from onnxsmith.schemas.error_info import ErrorInfo
from onnxsmith.schemas.report import ModelFacts, Placement


class SampleProblem(ErrorInfo):
    """The error with which a job would reject the samples."""


class SampleCheck(BaseModel):
    """The result of loading and validating the samples."""

    count: int = Field(default=0, description="The number of distinct samples")
    labelled: int = Field(default=0, description="The number of samples that have a label")
    error: SampleProblem | None = Field(default=None, description="Null if the samples are valid")


class Inspection(BaseModel):
    """The contents of inspection.json."""

    model: ModelFacts = Field(description="The model's size, operators, inputs and outputs")
    placements: list[Placement] = Field(
        description="The predicted placement of the unoptimized model on each target"
    )
    samples: SampleCheck | None = Field(
        default=None, description="Null if no samples were provided"
    )
